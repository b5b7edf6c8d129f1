"""Certificates and keys on disk, and the checks that need no connection."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedgen.errors import FedgenError
from fedgen.federation.kits import certificates
from fedgen.federation.kits.certificates import PURPOSES, UNREADABLE, Identity, pem
from fedgen.federation.kits.manifests import RESTORE, read_bounded
from fedgen.files import move, write_bytes

AUTHORITY = "ca"
_LARGEST = 2**16


@dataclass(frozen=True)
class Credentials:
    """All that one end of a connection needs."""

    authority: x509.Certificate
    own: Identity = field(repr=False)


def identity_files(folder: Path, role: str) -> tuple[Path, Path]:
    """The certificate and the key of the authority, the server or a site."""
    return folder / f"{role}.crt", folder / f"{role}.key"


def write_identity(folder: Path, role: str, identity: Identity) -> None:
    certificate, key = identity_files(folder, role)
    write_bytes(key, identity.key_pem(), owner_only=True)
    write_bytes(certificate, pem(identity.certificate))


def write_credentials(folder: Path, role: str, credentials: Credentials) -> None:
    write_bytes(identity_files(folder, AUTHORITY)[0], pem(credentials.authority))
    write_identity(folder, role, credentials.own)


def read_certificate(path: Path) -> x509.Certificate:
    try:
        certificate = x509.load_pem_x509_certificate(read_bounded(path, _LARGEST))
        # These parts are parsed only when they are first used.
        _ = certificate.subject, certificate.extensions, certificate.public_key()
    except (*UNREADABLE, x509.UnsupportedGeneralNameType) as error:
        raise FedgenError(f"{path} is not a certificate; {RESTORE}.") from error
    return certificate


def next_key_file(folder: Path, role: str) -> Path:
    """A key that awaits its certificate."""
    return folder / f"{role}.next.key"


def read_key(path: Path) -> ec.EllipticCurvePrivateKey:
    try:
        key = load_pem_private_key(read_bounded(path, _LARGEST), password=None)
    except UNREADABLE as error:
        raise FedgenError(f"{path} is not a private key; {RESTORE}.") from error
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FedgenError(f"{path} is not the key of a fedgen certificate; {RESTORE}.")
    return key


def read_identity(folder: Path, role: str) -> Identity:
    (certificate_path, key_path) = identity_files(folder, role)
    renewed = next_key_file(folder, role)
    certificate = read_certificate(certificate_path)
    if renewed.exists() and read_key(renewed).public_key() == certificate.public_key():
        move(renewed, key_path)
    if role == "site" and not key_path.exists():
        raise FedgenError(
            f"Cannot read {key_path}; put this kit where `fedgen request` made the key, or {RESTORE}."
        )
    if (key := read_key(key_path)).public_key() != certificate.public_key():
        raise FedgenError(f"{key_path} is not the key of {certificate_path.name}; {RESTORE}.")
    # Only now, so that a link in a kit cannot change the mode of some other file.
    _keep_private(key_path)
    require_in_date(certificate, certificate_path)
    return Identity(certificate, key)


def read_credentials(folder: Path, role: str) -> Credentials:
    authority_path = identity_files(folder, AUTHORITY)[0]
    path = identity_files(folder, role)[0]
    authority = read_certificate(authority_path)
    own = read_identity(folder, role)
    try:
        own.certificate.verify_directly_issued_by(authority)
    except (*UNREADABLE, InvalidSignature) as error:
        raise FedgenError(
            f"{path} was not issued by the authority in {authority_path}; {RESTORE}."
        ) from error
    usages = [list(e.value) for e in own.certificate.extensions if isinstance(e.value, x509.ExtendedKeyUsage)]
    if usages != [[PURPOSES[role]]]:
        raise FedgenError(f"{path} is not a {role}'s certificate; {RESTORE}.")
    require_in_date(authority, authority_path)
    return Credentials(authority, own)


def require_in_date(certificate: x509.Certificate, path: Path) -> None:
    start = certificate.not_valid_before_utc
    end = certificate.not_valid_after_utc
    if certificates.now() < start:
        raise FedgenError(
            f"{path} is not valid until {start:%Y-%m-%d %H:%M} UTC; check this machine's clock."
        )
    if certificates.now() > end:
        raise FedgenError(
            f"{path} expired on {end:%Y-%m-%d}; if this machine's clock is right, "
            "renew it with `fedgen request` and `fedgen provision --sign`, unless ca.crt has too."
        )


def _keep_private(key: Path) -> None:
    """Zips and copies forget a file's mode."""
    try:
        if os.name == "posix" and key.stat().st_mode & 0o077:
            key.chmod(0o600)
    except OSError as error:
        raise FedgenError(
            f"Other users can read {key}, and fedgen cannot change that ({error.strerror}); "
            f"run `chmod 600 {shlex.quote(str(key))}` where it can be written."
        ) from error
