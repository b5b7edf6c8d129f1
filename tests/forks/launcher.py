"""`launcher.py SOCKET SCRIPT [WORD ...]` has the server run the script, and ends as the script does."""

import marshal
import os
import signal
import socket
import sys

PASSED_ON = {signal.SIGINT: signal.SIGINT, signal.SIGTERM: signal.SIGTERM, signal.SIGUSR1: signal.SIGKILL}

with socket.socket(socket.AF_UNIX) as connection:
    connection.connect(sys.argv[1])
    request = marshal.dumps((sys.argv[2:], dict(os.environ), os.getcwd()))  # noqa: PTH109 (pathlib is slow to import)
    socket.send_fds(connection, [len(request).to_bytes(4)], [0, 1, 2])
    connection.sendall(request)
    for number in PASSED_ON:
        signal.signal(number, lambda received, _: connection.send(bytes([PASSED_ON[received]])))
    status = int(connection.recv(8))

if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    signal.raise_signal(-status)
sys.exit(status)
