"""A cache of prompt and example vectors under `LEXIDET_CACHE`, so that an edit embeds only what it changed."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from ...schemas.io.fingerprints import compute_fingerprint
from ...schemas.io.object_store import get_cache_directory
from ...schemas.records import CorruptFileError, read_rows, write_rows


class VectorCache:
    """Vectors by key. Each batch of new ones is a file of its own, so concurrent runs need no lock."""

    def __init__(self, *identity: object) -> None:
        """`identity` is all that a vector depends on, beside its key."""
        self.directory = get_cache_directory() / "vectors" / compute_fingerprint(*identity)

    def get_vectors(self, keys: Sequence[str], compute: Callable[[list[int]], np.ndarray]) -> np.ndarray:
        """Return (N, D) float32 vectors. `compute` gets the indices in `keys` of the missing ones, if there are any."""
        hashes, vectors = list(map(compute_fingerprint, keys)), {}  # hashed, so that no class name is stored here
        index_by_hash = {key: index for index, key in enumerate(hashes)}
        for path in sorted(self.directory.glob("[!.]*.parquet")):
            with suppress(CorruptFileError, OSError):  # a damaged entry is computed again
                vectors |= {row["id"]: row["float32"] for row in read_rows(path, ids=index_by_hash)}
        if missing := [key for key in index_by_hash if key not in vectors]:
            computed = compute([index_by_hash[key] for key in missing]).astype("<f4")
            vectors |= dict(zip(missing, map(np.ndarray.tobytes, computed), strict=True))
            with suppress(OSError):  # a read-only cache only costs time
                path = self.directory / f"{compute_fingerprint(missing)}.parquet"
                write_rows(path, [{"id": key, "float32": vectors[key]} for key in missing])
        return np.stack([np.frombuffer(vectors[key], "<f4") for key in hashes])
