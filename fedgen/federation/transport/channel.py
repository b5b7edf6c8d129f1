"""A site's channel to the server: retries, and why it failed. No text from the server is passed on."""

import random
import socket
import ssl
import time
from collections.abc import Callable
from typing import Self, TypeVar

import grpc

from fedgen.errors import FedgenError
from fedgen.federation.kits import SiteKit
from fedgen.federation.kits.addresses import is_loopback, join, split
from fedgen.federation.kits.certificates import pem
from fedgen.federation.kits.credentials import identity_files, require_in_date
from fedgen.federation.transport.protocol import LARGEST_TASK, HubStub, grpc_options
from fedgen.formatting import duration
from fedgen.progress import Notice, Progress, silent

# Pings find a dead link. This only ends a short call to a server that answers pings and nothing else.
CALL_SECONDS = 300.0
_IDLE_SECONDS = 5.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
_Status = grpc.StatusCode

Reply = TypeVar("Reply")


class Interrupted(Exception):
    """The call ended without doing its work, and is worth repeating."""


class Channel:
    """Dials when a call needs it, so any time may pass between calls. For one thread at a time.

    `address` is dialled in place of the kit's, whose host name is still the one verified. Each call waits out
    up to `patience` seconds of continuous outage, or any outage if that is None.
    """

    def __init__(
        self,
        kit: SiteKit,
        *,
        address: str | None = None,
        patience: float | None = None,
        progress: Progress = silent,
    ) -> None:
        self._kit = kit
        self._patience = patience
        self.progress = progress
        self._host, self._port = (kit.host, kit.port) if address is None else split(address, kit.port)
        self.address = join(self._host, self._port)
        self._grpc: grpc.Channel | None = None
        self._used = 0.0
        self._advice = ""
        self._down_since: float | None = None
        self._pause = _FIRST_PAUSE

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def advise(self, sentence: str) -> None:
        """What to add whenever the server is found to be gone."""
        self._advice = f" {sentence}".rstrip()

    def call(self, attempt: Callable[[HubStub], Reply]) -> Reply:
        """Repeat `attempt` until it returns, the fault proves lasting, or patience ends."""
        self.advanced()
        while True:
            if time.monotonic() - self._used > _IDLE_SECONDS:
                self.close()
            was_open = self._grpc is not None
            try:
                return attempt(self.stub())
            except grpc.RpcError as error:
                status = error.code()
            except Interrupted:
                status = _Status.ABORTED
            finally:
                self._used = time.monotonic()
            self.close()
            self._refuse_lasting(status)
            # A channel that has gone stale is no outage unless a new one fails too.
            if not was_open:
                self._wait()

    def advanced(self) -> None:
        """Work got done, so any outage is over."""
        self._down_since = None
        self._pause = _FIRST_PAUSE

    def stub(self) -> HubStub:
        self._grpc = self._grpc or self._dial()
        return HubStub(self._grpc)

    def close(self) -> None:
        if self._grpc:
            self._grpc.close()
        self._grpc = None

    def violation(self) -> FedgenError:
        return FedgenError(
            f"The server at {self.address} does not follow this fedgen's protocol; "
            "agree on a version with the coordinator."
        )

    def _dial(self) -> grpc.Channel:
        own = self._kit.credentials.own
        authority = self._kit.credentials.authority
        connect_seconds = 20 if self._patience is None else min(max(self._patience, 3), 20)
        options = [
            *grpc_options(LARGEST_TASK),
            ("grpc.enable_http_proxy", int(not is_loopback(self._host))),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_retries", 0),
            ("grpc.service_config_disable_resolution", 1),
            # Despite its name, this is how long one attempt to connect may take.
            ("grpc.min_reconnect_backoff_ms", round(connect_seconds * 1000)),
        ]
        if self._host != self._kit.host:
            options.append(("grpc.ssl_target_name_override", self._kit.host))
        credentials = grpc.ssl_channel_credentials(pem(authority), own.key_pem(), pem(own.certificate))
        # With the scheme spelled out, a host called `unix` is not taken for a path.
        return grpc.secure_channel(f"dns:///{self.address}", credentials, options)

    def _refuse_lasting(self, status: grpc.StatusCode) -> None:
        if status in (_Status.PERMISSION_DENIED, _Status.UNAUTHENTICATED):
            raise refused(self._kit)
        if status in (_Status.UNIMPLEMENTED, _Status.INVALID_ARGUMENT, _Status.RESOURCE_EXHAUSTED):
            raise self.violation()
        if status == _Status.UNAVAILABLE:
            diagnose(self._kit, self._host, self._port)

    def _wait(self) -> None:
        now = time.monotonic()
        is_new = self._down_since is None
        since = self._down_since = now if self._down_since is None else self._down_since
        left = float("inf") if self._patience is None else since + self._patience - now
        if left <= 0:
            tried = f" for {duration(now - since)}" if not is_new else ""
            raise FedgenError(
                f"No server answered at {self.address}{tried}; "
                f"check that it runs and that this machine can reach it, then repeat the command."
                f"{self._advice}"
            )
        if is_new:
            self.progress(
                Notice(f"The server at {self.address} does not answer; trying again.{self._advice}")
            )
        # The jitter keeps many sites from returning to a restarted server all at once.
        time.sleep(min(left, self._pause * random.uniform(0.7, 1)))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


_SECONDS = 2.0
# OpenSSL's X509_V_ERR numbers.
_OUT_OF_DATE = (9, 10)
_WRONG_PURPOSE = 26
_WRONG_NAME = (62, 64)


def refused(kit: SiteKit) -> FedgenError:
    return FedgenError(
        f"The server refuses the certificate of the site {kit.name!r}, which is revoked or not on its list; "
        "ask the coordinator for a new kit."
    )


def diagnose(kit: SiteKit, host: str, port: int) -> None:
    """Raise if a handshake shows a fault that waiting will not cure."""
    certificate, key = identity_files(kit.folder, "site")
    require_in_date(kit.credentials.own.certificate, certificate)
    address = join(host, port)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(cadata=pem(kit.credentials.authority).decode())
        context.load_cert_chain(certificate, key)
        context.set_alpn_protocols(["h2"])
        with (
            socket.create_connection((host, port), _SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=kit.host) as secure,
        ):
            # In TLS 1.3 the server judges this end's certificate only after the handshake has returned.
            secure.recv(1)
    except ssl.SSLCertVerificationError as error:
        raise FedgenError(f"The server at {address} {_fault(kit, error.verify_code)}.") from None
    except ssl.SSLError as error:
        reason = error.reason or ""
        if "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason):
            raise refused(kit) from None
        if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            raise FedgenError(
                f"What answers at {address} is not a fedgen server; check the address."
            ) from None
    except OSError:
        return


def _fault(kit: SiteKit, code: int) -> str:
    if code in _WRONG_NAME:
        return f"has no certificate for the name {kit.host}; ask the coordinator for a new kit"
    if code in _OUT_OF_DATE:
        return "has a certificate that is not valid today; check this machine's clock"
    if code == _WRONG_PURPOSE:
        return "shows a certificate that is not a server's; check the address, and tell the coordinator"
    return "does not belong to this kit's federation; check the address, or ask the coordinator for a new kit"
