"""Why a connection failed. gRPC reports a wrong certificate and an absent server alike."""

import socket
import ssl

from fedgen.errors import FedgenError
from fedgen.federation.kits import SiteKit
from fedgen.federation.kits.addresses import join
from fedgen.federation.kits.certificates import pem
from fedgen.federation.kits.credentials import identity_files, require_in_date

_SECONDS = 2.0
# OpenSSL's X509_V_ERR numbers.
_OUT_OF_DATE, _WRONG_PURPOSE, _WRONG_NAME = (9, 10), 26, (62, 64)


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
