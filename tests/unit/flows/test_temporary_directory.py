from lexidet.flows.driver.temporary_directory import MAX_PATH_BYTES, create_temporary_directory


def test_the_drivers_files_go_to_tmpdir_under_a_short_path(tmp_path, monkeypatch):
    (parent := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(parent))
    with create_temporary_directory() as directory:
        (directory / "file").touch()
        assert len(str(directory)) <= MAX_PATH_BYTES and len(list(parent.glob("*/file"))) == 1
    assert not directory.is_symlink() and not list(parent.iterdir())
