"""The cache of prompt vectors."""

import numpy as np

from lexidet.stages.dictionary.vector_cache import VectorCache


def get_vectors(cache, keys):
    computed = []

    def compute_vectors(indices):
        computed.extend(keys[index] for index in indices)
        return np.array([[len(keys[index]), 1 / 3] for index in indices])

    assert cache.get_vectors(keys, compute_vectors).tolist() == np.float32([[len(key), 1 / 3] for key in keys]).tolist()
    return computed


def test_only_new_keys_are_computed_and_a_damaged_file_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("LEXIDET_CACHE", str(tmp_path))
    assert get_vectors(VectorCache("model"), ["secret", "ox", "secret"]) == ["secret", "ox"]
    (path,) = tmp_path.rglob("*.parquet")
    assert get_vectors(VectorCache("model"), ["ox", "horse", "secret"]) == ["horse"]
    assert get_vectors(VectorCache("another model"), ["ox"]) == ["ox"]
    path.write_bytes(path.read_bytes()[:-20])
    assert get_vectors(VectorCache("model"), ["horse", "ox"]) == ["ox"]
