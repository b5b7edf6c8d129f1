"""Keys that never leave their site: a site's signing request, and the coordinator's answer to it."""

import hashlib
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedgen.errors import FedgenError
from fedgen.federation.kits import certificates
from fedgen.federation.kits.allow_list import ALLOW_LIST, AllowList, check_names
from fedgen.federation.kits.certificates import common_name, fingerprint, key_pem, pem
from fedgen.federation.kits.credentials import (
    AUTHORITY,
    identity_files,
    next_key_file,
    read_certificate,
    read_key,
    write_identity,
)
from fedgen.federation.kits.manifests import MANIFEST, read_bounded, read_document, write_document
from fedgen.federation.kits.provisioning import issuing
from fedgen.files import write_bytes, writing
from fedgen.privacy.masking import encoded
from fedgen.progress import Notice, Progress

# The server's own certificate is renewed along with a site's once it has less than this left.
_SOON = timedelta(days=365)
_PROOF = "made-here"


def write_request(folder: Path, name: str | None, state: Path, progress: Progress) -> tuple[Path, str]:
    """Gives the request's file and its key's fingerprint. A kit's present key serves until it is replaced."""
    certificate, key_path = identity_files(folder, "site")
    if certificate.exists():
        known = common_name(read_certificate(certificate))
        key_path = next_key_file(folder, "site")
        if name not in (None, known):
            raise FedgenError(f"{folder} is the kit of the site {known!r}; leave out --name to renew it.")
        name = known
    if name is None:
        raise FedgenError("--name is missing; give the name that this site will have in the federation.")
    check_names([name])
    if not key_path.exists():
        made = certificates.new_key()
        with writing(state):
            state.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_bytes(_home(state, made.public_key()) / _PROOF, b"")
        write_bytes(key_path, key_pem(made), owner_only=True)
    key = read_key(key_path)
    if not homes_of(key.public_key(), state):
        remedy = f"to share noise, delete {key_path} and repeat this command"
        progress(Notice(f"Warning: {state} does not show that this key was made here; {remedy}."))
    subject = certificates.subject_named(name)
    request = x509.CertificateSigningRequestBuilder().subject_name(subject).sign(key, hashes.SHA256())
    write_bytes(path := folder / f"{name}.csr", request.public_bytes(serialization.Encoding.PEM))
    return path, key_fingerprint(key.public_key())


def homes_of(key: ec.EllipticCurvePublicKey, *states: Path) -> set[Path]:
    """Its folders in these `states`, if it was made here. Any file in a kit may be from the coordinator."""
    return {home.resolve() for state in states if ((home := _home(state, key)) / _PROOF).exists()}


def _home(state: Path, key: ec.EllipticCurvePublicKey) -> Path:
    return state / "own-keys" / encoded(key)


def key_fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """Short enough to compare by telephone."""
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).digest()[:16].hex(" ", 2)


def read_requests(paths: Sequence[Path]) -> dict[str, ec.EllipticCurvePublicKey]:
    """Only the name and the key are taken from a request."""
    requests = []
    for path in paths:
        try:
            request = x509.load_pem_x509_csr(read_bounded(path, 2**16))
            name = common_name(request)
            key = request.public_key()
            is_signed = request.is_signature_valid
        except (FedgenError, *certificates.UNREADABLE) as error:
            raise FedgenError(
                f"{path} is no signing request; give the .csr from `fedgen request`."
            ) from error
        if not (is_signed and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1"):
            raise FedgenError(f"{path} is not signed by a P-256 key; ask the site to run `fedgen request`.")
        requests.append((name, key))
    check_names([name for name, _ in requests])
    return dict(requests)


def sign(folder: Path, keys: dict[str, ec.EllipticCurvePublicKey]) -> bool:
    """Write a kit without a key for each site, replacing any earlier one. True if the server's is new too."""
    with issuing(folder) as (authority, server, manifest):
        allow_list = read_document(folder / "server" / ALLOW_LIST, AllowList)
        check_names(list(keys), [*allow_list.allowed, *allow_list.revoked])
        for name, key in keys.items():
            kit = folder / "sites" / name
            issued = certificates.certify_site(authority, name, key)
            certificate, own_key = identity_files(kit, "site")
            write_bytes(identity_files(kit, AUTHORITY)[0], pem(authority.certificate))
            write_bytes(certificate, pem(issued))
            write_document(kit / MANIFEST, manifest)
            if own_key.exists() and read_key(own_key).public_key() != key:
                own_key.unlink()
            allow_list = allow_list.revoking([name]).adding({name: fingerprint(issued)})
        own_keys = allow_list.own_keys | {name: encoded(key) for name, key in keys.items()}
        write_document(folder / "server" / ALLOW_LIST, allow_list.model_copy(update={"own_keys": own_keys}))
        end = read_certificate(identity_files(folder / "server", "server")[0]).not_valid_after_utc
        if is_due := end < min(certificates.now() + _SOON, authority.certificate.not_valid_after_utc):
            write_identity(folder / "server", "server", certificates.issue_server(authority, server.hosts))
        return is_due
