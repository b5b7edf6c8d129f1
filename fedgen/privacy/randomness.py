"""The cryptographic stream behind all noise and every draw that is made for a private record."""

import hashlib
import math
import secrets
from typing import NoReturn

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from torch import Tensor

from fedgen.errors import PrivacyError

_DRAWS_PER_NOISE = 4
# Few enough to stay in the cache.
_NOISES_AT_ONCE = 2**15


class SecretStream:
    """Random tensors, on the CPU, from AES-256 in counter mode under a key from the operating system."""

    def __init__(self, key: bytes | None = None) -> None:
        cipher = Cipher(algorithms.AES(key or secrets.token_bytes(32)), modes.CTR(bytes(16)))
        self._keystream = cipher.encryptor()

    @classmethod
    def guessable(cls, seed: int, name: str) -> "SecretStream":
        """A stream that anyone who knows `seed` can repeat. Its noise protects nothing."""
        return cls(hashlib.sha256(f"{seed}/{name}".encode()).digest())

    def __reduce__(self) -> NoReturn:
        raise PrivacyError("The state of a secret stream is never copied or sent.")

    def uniform(self, *shape: int) -> Tensor:
        """float64 in the open interval (0, 1), with 52 random bits each."""
        words = np.frombuffer(self._keystream.update(bytes(8 * math.prod(shape))), dtype="<u8")
        # As the fraction of a float in [1, 2), the bits need no conversion.
        floats = (words >> 12 | 0x3FF << 52).view(np.float64)
        return torch.from_numpy(floats).sub_(1 - 2.0**-53).reshape(shape)

    def normal(self, *shape: int) -> Tensor:
        """float32 standard normals, for a record's own draws. Mechanisms use `noise`."""
        words = np.frombuffer(self._keystream.update(bytes(4 * math.prod(shape))), dtype="<i4")
        symmetric = ((words >> 8).astype(np.float32) + 0.5) * 2.0**-23
        return torch.from_numpy(symmetric).erfinv_().mul_(math.sqrt(2)).reshape(shape)

    def noise(self, *shape: int) -> Tensor:
        """float64 standard normals for a mechanism.

        Each is a sum of several draws, which fills the gaps that one draw leaves among the floats
        (Holohan and Braghin, arXiv 2107.10138).
        """
        total = torch.empty(math.prod(shape), dtype=torch.float64)
        size = _DRAWS_PER_NOISE * min(len(total), _NOISES_AT_ONCE)
        zeros = memoryview(bytes(8 * size))
        words = torch.empty(size + 2, dtype=torch.int64)
        for part in total.split(_NOISES_AT_ONCE):
            size = _DRAWS_PER_NOISE * len(part)
            self._keystream.update_into(zeros[: 8 * size], words.numpy().view(np.uint8).data)
            # Floats in (2, 4) with an odd fraction, which lie evenly on both sides of 3.
            floats = words[:size].bitwise_and_(2**52 - 1).bitwise_or_(0x400 << 52 | 1).view(torch.float64)
            torch.sum(floats.sub_(3).erfinv_().view(_DRAWS_PER_NOISE, len(part)), dim=0, out=part)
        return total.mul_(math.sqrt(2 / _DRAWS_PER_NOISE)).reshape(shape)
