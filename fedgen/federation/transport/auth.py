"""Who may call, and how much of the server one site may occupy."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
from cryptography import x509

from fedgen.errors import FedgenError
from fedgen.federation.kits import ServerKit
from fedgen.federation.kits.certificates import common_name

CALLS_PER_SITE = 8


@dataclass(frozen=True, eq=False)
class Call:
    kit: ServerKit
    certificate: x509.Certificate
    method: str
    context: grpc.ServicerContext

    @property
    def site(self) -> str:
        return common_name(self.certificate)

    def check(self) -> None:
        """End the call unless its certificate is on the allow-list at this moment."""
        try:
            admitted = self.kit.admits(self.certificate)
        except FedgenError:
            # An unreadable list admits nobody, and revokes nobody either.
            self.postpone()
        else:
            if not admitted:
                self.context.abort(grpc.StatusCode.PERMISSION_DENIED, "")

    def postpone(self) -> None:
        """End the call in the way that makes a site try again."""
        self.context.abort(grpc.StatusCode.UNAVAILABLE, "")


class Authenticator:
    def __init__(self, kit: ServerKit) -> None:
        self._kit = kit
        self._lock = threading.Lock()
        self._calls: defaultdict[str, list[Call]] = defaultdict(list)

    @contextmanager
    def admit(self, method: str, context: grpc.ServicerContext) -> Iterator[Call]:
        """A site's older calls may be half dead, so they are the ones that give way."""
        presented = next(iter(context.auth_context().get("x509_pem_cert", ())), b"")
        if not presented:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "")
        call = Call(self._kit, x509.load_pem_x509_certificate(presented), method, context)
        call.check()
        with self._lock:
            calls = self._calls[call.site]
            if len(calls) >= CALLS_PER_SITE:
                calls[0].context.cancel()
                call.postpone()
            for older in calls:
                if older.method == method == "Upload":
                    older.context.cancel()
            calls.append(call)
        try:
            yield call
        finally:
            with self._lock:
                calls.remove(call)

    def cancel_transfers(self) -> None:
        with self._lock:
            for calls in self._calls.values():
                for call in calls:
                    if call.method in ("Upload", "Fetch"):
                        call.context.cancel()
