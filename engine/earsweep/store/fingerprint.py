"""Short digests that tell whether two inputs are the same."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from earsweep.core.limits import size_error

DIGEST_LENGTH = 16  # hexadecimal digits, where a digest is stored for each image


def fingerprint(parts: Iterable[object]) -> str:
    """Return a digest of a sequence of arrays and JSON values."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype.str}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).data)
        else:
            digest.update(json.dumps(part, sort_keys=True).encode() + b"\n")
    return digest.hexdigest()[:32]


def bytes_fingerprint(data: bytes) -> str:
    """Return the digest that `file_fingerprint` gives a file of these bytes."""
    return hashlib.sha256(data).hexdigest()[:32]


def file_fingerprint(path: Path, max_bytes: int = 2**63) -> str:
    """Return a digest of the file's bytes, or "" if it cannot be read. The decoder reports why."""
    try:
        if size_error(path, max_bytes):
            return ""
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except OSError:
        return ""
