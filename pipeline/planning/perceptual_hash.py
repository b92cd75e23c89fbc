"""A DCT-based perceptual hash, to find near copies: an image re-encoded, resized, trimmed, brightened or mirrored."""

import numpy as np
from PIL import Image

HASH_IMAGE_SIZE, HASH_LENGTH = 32, 63
EMPTY_HASH = bytes(HASH_LENGTH)  # of a blank or unreadable image; it matches nothing
# benchmarks/near_copies.py measures the recall and false positives of these two thresholds.
MIN_COSINE_SIMILARITY = 0.78
MAX_HAMMING_DISTANCE = 18

_DCT_BASIS = np.cos(
    np.pi * np.outer(np.arange(8), np.arange(HASH_IMAGE_SIZE) + 0.5) / HASH_IMAGE_SIZE
)  # (frequency, pixel)
_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES = np.divmod(np.arange(1, HASH_LENGTH + 1), 8)
_FLIP_SIGNS = np.where(_HORIZONTAL_FREQUENCIES % 2, -1, 1)  # a horizontal flip negates the odd horizontal frequencies


def compute_perceptual_hash(image: Image.Image) -> bytes:
    """Return the 63 lowest non-constant DCT coefficients of `image`, as int8."""
    grayscale = np.asarray(
        image.convert("L").resize((HASH_IMAGE_SIZE, HASH_IMAGE_SIZE), Image.Resampling.BILINEAR), dtype=np.float64
    )
    coefficients = (_DCT_BASIS @ grayscale @ _DCT_BASIS.T).ravel()[1:]
    if np.abs(coefficients).max() < HASH_IMAGE_SIZE**2 / 8:  # no amplitude reaches half a gray level
        return EMPTY_HASH
    # Without whitening, the lowest frequencies would make all photos with a bright sky similar.
    whitened = np.sign(coefficients) * np.sqrt(
        np.abs(coefficients) * np.hypot(_VERTICAL_FREQUENCIES, _HORIZONTAL_FREQUENCIES)
    )
    return (127 * whitened / np.abs(whitened).max()).round().astype(np.int8).tobytes()


class PerceptualHashIndex:
    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors = vectors  # (N, 63) int8
        self.sign_bits = np.concatenate(
            [_pack_sign_bits(chunk) for chunk in np.array_split(vectors, len(vectors) // 4096 + 1)]
        )

    def __len__(self) -> int:
        return len(self.vectors)

    def match_near_duplicates(self, vector: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the near copies of `vector`. The signs' Hamming distance rules out nearly all."""
        is_duplicate, sign_bits = np.zeros(len(self), dtype=bool), _pack_sign_bits(vector[None])
        for factors in (np.ones(HASH_LENGTH), _FLIP_SIGNS):
            query_bits, query = sign_bits ^ _pack_sign_bits(-factors[None]), (vector * factors).astype(np.float32)
            indexes = np.flatnonzero(np.bitwise_count(self.sign_bits ^ query_bits) <= MAX_HAMMING_DISTANCE)
            candidates = self.vectors[indexes].astype(np.float32)
            is_duplicate[indexes] |= candidates @ query > MIN_COSINE_SIMILARITY * np.linalg.norm(
                candidates, axis=1
            ) * np.linalg.norm(query)
        return is_duplicate


def _pack_sign_bits(vectors: np.ndarray) -> np.ndarray:
    return np.packbits(vectors > 0, axis=1).view(np.uint64).ravel()
