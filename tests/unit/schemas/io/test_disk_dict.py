"""Scratch databases on a full disk."""

import pytest

from lexidet.schemas.io.disk_dict import ScratchSpaceError, create_scratch_database


def test_full_scratch_database_names_the_directory_and_stays_failed(tmp_path, monkeypatch):
    monkeypatch.setenv("SQLITE_TMPDIR", str(tmp_path))
    database = create_scratch_database("CREATE TABLE rows (value BLOB); PRAGMA max_page_count = 4")
    for statement in ("INSERT INTO rows VALUES (zeroblob(100000))", "SELECT * FROM rows"):
        with pytest.raises(ScratchSpaceError, match=f"{tmp_path}: database or disk is full.*TMPDIR"):
            database.execute(statement)
