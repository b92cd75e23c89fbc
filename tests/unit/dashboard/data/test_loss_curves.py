import json

import pytest
from tensorboardX import SummaryWriter

from lexidet.dashboard.data import loss_curves
from lexidet.dashboard.data.loss_curves import MAX_CURVE_POINTS, SAMPLED_LINE_COUNT, read_loss_curves

TAG = "loss/box"


def append_json_lines(training_directory, steps, scale):
    (path := training_directory / "curves" / "losses.jsonl").parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps({"step": step, "values": {TAG: scale * step}}) + "\n" for step in steps)


def write_event_file(training_directory, steps, scale):
    with SummaryWriter(str(training_directory / "curves"), purge_step=steps[0], filename_suffix=str(scale)) as writer:
        for step in steps:
            writer.add_scalar(TAG, scale * step, step)


@pytest.mark.parametrize(
    ("write_before_resume", "write_after_resume"),
    [
        (append_json_lines, append_json_lines),
        (write_event_file, write_event_file),
        (write_event_file, append_json_lines),
    ],
)
def test_repeated_steps_use_the_last_value_and_a_truncated_record_is_skipped(
    tmp_path, write_before_resume, write_after_resume
):
    assert read_loss_curves(tmp_path) == {}
    write_before_resume(tmp_path, range(6), 1)
    assert read_loss_curves(tmp_path)[TAG].T.tolist() == [[*range(6)], [*range(6)]]
    write_after_resume(tmp_path, range(4, 9), 10)
    last_path = max((tmp_path / "curves").iterdir())
    last_path.write_bytes(last_path.read_bytes()[:-10])
    assert read_loss_curves(tmp_path)[TAG].T.tolist() == [[*range(8)], [0, 1, 2, 3, 40, 50, 60, 70]]


def test_a_long_training_is_sampled_evenly(tmp_path, monkeypatch):
    step_count, parsed_lines, parse_json = 50_000, [], json.loads
    append_json_lines(tmp_path, range(step_count), 2)
    monkeypatch.setattr(loss_curves.json, "loads", lambda line: parsed_lines.append(line) or parse_json(line))
    steps, values = read_loss_curves(tmp_path)[TAG].T
    assert len(parsed_lines) == pytest.approx(SAMPLED_LINE_COUNT, rel=0.01)
    assert len(steps) == MAX_CURVE_POINTS and values == pytest.approx(2 * steps)
    assert steps[0] < 0.01 * step_count and steps[-1] > 0.99 * step_count
