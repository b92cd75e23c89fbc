"""Retrying reads after transient errors."""

import errno

import pytest

from lexidet.schemas.io import regular_files

from ....support.io_faults import fail_first_calls


def test_failed_read_continues_at_its_offset_unless_the_file_changed(tmp_path):
    (path := tmp_path / "data").write_bytes(b"0123456789")
    with regular_files.open_regular_file(path) as file:
        raw = file.raw
        assert raw.read(4) == b"0123"
        assert raw._read_with_retries(fail_first_calls(raw.read, errno.ESTALE, 2), 3) == b"456"
        path.write_bytes(b"other content")
        with pytest.raises(OSError, match="changed while"):
            raw._read_with_retries(fail_first_calls(raw.read, errno.ESTALE, 1), 3)
