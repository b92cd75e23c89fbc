import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lexidet.schemas.errors import LexidetError
from lexidet.schemas.sources.loader import read_source

from ....support.annotation_builders import write_images


def read_texts(source):
    return {name: list(sample.texts) for name, sample in read_source(source).samples.items()}


TABLES = {
    "plain.csv": 'image,caption\nin/a.jpg,"a cat, asleep"\nin/b.jpg,"""Rex"" the dog"\nin/a.jpg,a pet\n',
    "excel.CSV": "\ufeffPhotos;;\r\n\r\nId;Text;File Name\r\n1;a cat, asleep;in\\a.jpg\r\n;;\r\n"
    '2;"""Rex"" the dog";in\\b.jpg\r\n3;a pet;in\\a.jpg',
    "unquoted.tsv": 'filepath\ttitle\nin/a.jpg\ta cat, asleep\nin/b.jpg\t"Rex" the dog\nin/a.jpg\ta pet\n',
    "headless.tsv": 'a cat, asleep\tin/a.jpg\n"Rex" the dog\tin/b.jpg\na pet\tin/a.jpg\n',
    "flickr.csv": 'image_name| n| comment\nin/a.jpg| 0| a cat, asleep\nin/b.jpg| 0| "Rex" the dog\nin/a.jpg| 1| a pet',
    "metadata.jsonl": '{"file_name": "in/a.jpg", "text": ["a cat, asleep", "a pet"]}\n'
    '{"file_name": "in/b.jpg", "text": "\\"Rex\\" the dog"}\n',
    "lists.parquet": {
        "n": [1, 2],
        "path": ["in/a.jpg", "in/b.jpg"],
        "captions": [["a cat, asleep", "a pet"], ['"Rex" the dog']],
    },
}


@pytest.mark.parametrize("name", TABLES)
def test_each_table_dialect_gives_the_same_captions(name, tmp_path):
    root, content = write_images(tmp_path, ["in/a.jpg", "in/b.jpg"]), TABLES[name]
    if isinstance(content, dict):
        pq.write_table(pa.table(content), root / name)
    else:
        (root / name).write_bytes(content.encode())
    assert (
        read_texts(root / name)
        == read_texts(root)
        == {"in/a.jpg": ["a cat, asleep", "a pet"], "in/b.jpg": ['"Rex" the dog']}
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("url,caption\nhttp://example.invalid/a.jpg,a cat\n", "img2dataset"),
        ("path,colour,note\na.jpg,red,a cat\n", "ingest.caption_column"),
        ("path,caption\na.jpg,a cat, asleep\n", "more cells than the header"),
        ('path,caption\na.jpg,"a cat\na.jpg,a dog\n', "quotation marks"),
        ("path,caption\nelsewhere.jpg,a cat\n", "ingest.images"),
    ],
)
def test_an_ambiguous_table_is_rejected(content, message, tmp_path):
    (write_images(tmp_path, ["a.jpg"]) / "table.csv").write_text(content)
    with pytest.raises(LexidetError, match=f"table.csv.*{message}"):
        read_source(tmp_path / "table.csv")
