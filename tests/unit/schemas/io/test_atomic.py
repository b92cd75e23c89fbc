"""Atomic writes under transient and permanent errors."""

import errno
import os

import pytest

from lexidet.schemas.io.atomic import write_text

from ....support.io_faults import fail_first_calls


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize("error_code", [errno.EIO, errno.ESTALE, errno.EAGAIN])
def test_atomic_write_retries_transient_errors(tmp_path, monkeypatch, function_name, error_code):
    monkeypatch.setattr(os, function_name, fail_first_calls(getattr(os, function_name), error_code, 2))
    write_text(tmp_path / "a.txt", "content")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "content"}


@pytest.mark.parametrize(("error_code", "failure_count"), [(errno.ENOSPC, 1), (errno.EIO, 4)])
def test_permanent_write_error_keeps_the_previous_file(tmp_path, monkeypatch, error_code, failure_count):
    write_text(tmp_path / "a.txt", "previous")
    monkeypatch.setattr(os, "fsync", fail_first_calls(os.fsync, error_code, failure_count))
    with pytest.raises(OSError, match=os.strerror(error_code)):
        write_text(tmp_path / "a.txt", "content")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "previous"}
