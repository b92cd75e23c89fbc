"""Hashes that identify values and file contents."""

import hashlib
import json
from typing import Any

_encode_canonical_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def compute_fingerprint(*values: Any) -> str:
    return hashlib.sha256(_encode_canonical_json(values).encode()).hexdigest()[:16]


def compute_content_id(data: bytes) -> str:
    """Return an image's id, which depends only on the file's bytes."""
    return hashlib.sha256(data).hexdigest()[:24]
