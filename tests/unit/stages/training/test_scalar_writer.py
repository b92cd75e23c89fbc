import json
from contextlib import closing

from lexidet.stages.training.scalar_writer import ScalarWriter


def test_a_resume_appends_lines_and_discards_a_partial_one(tmp_path):
    path = tmp_path / "curves/losses.jsonl"
    with closing(ScalarWriter(tmp_path, 0)) as writer:
        for step in range(2):
            writer.write_scalars(step, {"loss/test": 1.0})
        assert len(path.read_text().splitlines()) == 2  # flushed while the training runs
    with path.open("a") as file:
        file.write('{"step": 2, "val')
    with closing(ScalarWriter(tmp_path, 1)) as writer:
        writer.write_scalars(1, {"loss/test": 0.5})
    expected = [{"step": step, "values": {"loss/test": value}} for step, value in [(0, 1.0), (1, 1.0), (1, 0.5)]]
    assert list(map(json.loads, path.read_text().splitlines())) == expected
