import pytest

from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import (
    CRATE,
    read_boxes,
    write_files,
)
from ....support.annotation_datasets import DATASETS


@pytest.mark.parametrize("dataset", DATASETS)
def test_each_format_is_read_in_a_directory_and_as_the_source(dataset, tmp_path):
    write_files(tmp_path, DATASETS[dataset])
    for path in (tmp_path, tmp_path / next(iter(DATASETS[dataset]))):
        source = read_source(path)
        ((name, sample),) = source.samples.items()
        assert read_boxes(path) == {"a.jpg": [CRATE]} and (source.root / name).is_file()
        assert (set(source.classes), sample.complete, sample.texts, source.warnings) == ({"crate"}, ("crate",), (), [])


def test_an_inaccessible_source_is_not_reported_as_missing(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LexidetError, match="loop: Too many levels"):
        read_source(tmp_path / "loop")
