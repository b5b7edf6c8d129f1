"""A private certificate authority, and the certificates that it issues."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedgen.federation.kits.addresses import ip_address

VALIDITY = timedelta(days=5 * 365)
_AUTHORITY_VALIDITY = timedelta(days=20 * 365)
UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion, x509.DuplicateExtension)
PURPOSES = {"server": ExtendedKeyUsageOID.SERVER_AUTH, "site": ExtendedKeyUsageOID.CLIENT_AUTH}
# Certificates start in the past, so that a machine whose clock is behind accepts them.
_CLOCK_SLACK = timedelta(days=1)


@dataclass(frozen=True)
class Identity:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    def key_pem(self) -> bytes:
        return key_pem(self.key)


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def now() -> datetime:
    return datetime.now(UTC)


def pem(certificate: x509.Certificate) -> bytes:
    return certificate.public_bytes(serialization.Encoding.PEM)


def fingerprint(certificate: x509.Certificate) -> str:
    return certificate.fingerprint(hashes.SHA256()).hex()


def federation_id(authority: x509.Certificate) -> str:
    return fingerprint(authority)[:32]


def common_name(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    """Empty unless there is exactly one."""
    names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if len(names) == 1 else ""


def subject_named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def new_authority() -> Identity:
    key = new_key()
    return Identity(_issue(None, key, f"fedgen authority {secrets.token_hex(8)}", key.public_key(), []), key)


def issue_server(authority: Identity, hosts: Sequence[str]) -> Identity:
    names = [x509.IPAddress(ip) if (ip := ip_address(host)) else x509.DNSName(host) for host in hosts]
    key = new_key()
    purpose = x509.ExtendedKeyUsage([PURPOSES["server"]])
    extensions = [purpose, x509.SubjectAlternativeName(names)]
    return Identity(
        _issue(authority.certificate, authority.key, "fedgen server", key.public_key(), extensions), key
    )


def issue_site(authority: Identity, name: str) -> Identity:
    key = new_key()
    return Identity(certify_site(authority, name, key.public_key()), key)


def certify_site(authority: Identity, name: str, key: ec.EllipticCurvePublicKey) -> x509.Certificate:
    return _issue(
        authority.certificate, authority.key, name, key, [x509.ExtendedKeyUsage([PURPOSES["site"]])]
    )


def _issue(
    issuer: x509.Certificate | None,
    signer: ec.EllipticCurvePrivateKey,
    name: str,
    key: ec.EllipticCurvePublicKey,
    extensions: Sequence[x509.ExtensionType],
) -> x509.Certificate:
    """Without an issuer, a self-signed authority. No other certificate outlasts its issuer's."""
    subject = subject_named(name)
    is_authority = issuer is None
    end = min(now() + VALIDITY, issuer.not_valid_after_utc) if issuer else now() + _AUTHORITY_VALIDITY
    usage = x509.KeyUsage(
        digital_signature=not is_authority,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer.subject if issuer else subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now() - _CLOCK_SLACK)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False
        )
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(signer, hashes.SHA256())
