"""The masks of a secure sum: each upload alone is uniform, and all of a roster's add up to their total.

Each pair of sites agrees on a secret by Diffie-Hellman on P-256, and expands it by HKDF-SHA256 and AES-256 in
counter mode. One of the two adds that stream to its numbers modulo 2⁶⁴, and the other subtracts it
(Bonawitz et al., CCS 2017, without the recovery from dropouts).

Whoever lacks both private keys of a pair cannot tell its stream from a uniform one. Take away the streams
of all the sites whose keys are known, and the other uploads are still joined pair by pair, so they are
uniform but for their total. Nobody learns more than that total.

A stream must hide only one value, since two uploads under it would give their difference. It therefore
follows from the roster, both names and a `context` that names the run, and a site answers a run once. Sites
that were told different things derive unrelated streams, and the server is left with a uniform sum.

Nothing here shows whose a public key is. The owners do that, by comparing the roster's fingerprint.
"""

import hashlib
import json
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedgen.config.roster import Roster
from fedgen.errors import PrivacyError

_CURVE = ec.SECP256R1()
# Few enough to stay in the cache.
_WORDS_AT_ONCE = 2**14


@dataclass(frozen=True)
class MaskingKey:
    """A site's private key, in a form that can go to a simulation's worker."""

    secret: int = field(repr=False)

    @classmethod
    def of(cls, key: ec.EllipticCurvePrivateKey) -> "MaskingKey":
        return cls(key.private_numbers().private_value)

    @classmethod
    def derived(cls, seed: bytes, name: str) -> "MaskingKey":
        """For a simulated site. The curve's order is above 2²⁵⁵."""
        return cls(1 + int.from_bytes(_expanded(seed, name.encode())) // 2)

    @property
    def public(self) -> str:
        return encoded(ec.derive_private_key(self.secret, _CURVE).public_key())


def encoded(key: ec.EllipticCurvePublicKey) -> str:
    """As a roster lists it."""
    return key.public_bytes(serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint).hex()


@lru_cache(maxsize=2)
def public_keys(roster: Roster) -> dict[str, ec.EllipticCurvePublicKey]:
    try:
        return {
            name: ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, bytes.fromhex(key))
            for name, key in roster.sites.items()
        }
    except ValueError:
        raise PrivacyError("The roster lists a key that is not a point of P-256.") from None


def masked(
    words: NDArray[np.int64], site: str, key: MaskingKey, roster: Roster, context: bytes
) -> NDArray[np.int64]:
    """The flat `words` of this `site`, with its stream for each other site."""
    if roster.sites.get(site) != key.public:
        raise PrivacyError(f"The roster does not list this key for {site}.")
    own = ec.derive_private_key(key.secret, _CURVE)
    common = [roster.fingerprint, hashlib.sha256(context).hexdigest()]
    streams = []
    for name, public in public_keys(roster).items():
        if name != site:
            secret = _expanded(
                own.exchange(ec.ECDH(), public), json.dumps(common + sorted([site, name])).encode()
            )
            cipher = Cipher(algorithms.AES(secret), modes.CTR(bytes(16)))
            streams.append((np.add if site < name else np.subtract, cipher.encryptor()))

    result = words.copy()
    zeros = memoryview(bytes(8 * _WORDS_AT_ONCE))
    buffer = np.empty(_WORDS_AT_ONCE + 2, dtype="<i8")
    target = buffer.view(np.uint8).data
    for start in range(0, len(result), _WORDS_AT_ONCE):
        part = result[start : start + _WORDS_AT_ONCE]
        source, stream_words = zeros[: part.nbytes], buffer[: len(part)]
        for combine, stream in streams:
            stream.update_into(source, target)
            combine(part, stream_words, out=part)
    return result


def _expanded(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt=b"fedgen secure sum", info=purpose).derive(secret)
