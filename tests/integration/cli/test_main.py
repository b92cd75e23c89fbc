"""Bad input produces a short message that names the cause, and a non-zero exit code."""

import pytest

from lexidet.cli.main import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nowhere --classes cat", "nowhere: no such file or directory"),
        ("run --classes cat", "name a SOURCE"),
        ("run photos nowhere --classes cat", "nowhere: no such file or directory"),
        ("run bad.yaml --classes cat", "bad.yaml is not a directory, an image, a tar"),
        ("run empty --classes cat", "empty holds no images"),
        ("run photos --set caption.enabled=false", "add --classes"),
        ("run photos --classes names.txt", "names.txt: No such file"),
        ("run photos --classes ,", "holds no class names"),
        ("run photos --classes cat --set label.treshold=1", "did you mean label.threshold?"),
        ("run photos --classes cat --set label.threshold=2", "label.threshold = '2'"),
        ("run photos --classes cat --set label.threshold", "stage.key=value"),
        ("run photos --classes cat --recipe best", "neither a file nor one of: accurate, decola, default"),
        ("run photos --classes cat --recipe bad.yaml", "bad.yaml: unknown setting embed.colour"),
        ("run photos --classes cat --set ray.gpus.embedd=1", "ray.gpus names an unknown stage, embedd"),
        ("run photos --classes cat --set ray.gpus.embed=2", "less than or equal to 1"),
        ("export run --format coco --to s3://bucket/labels.json", "--to takes a local path"),
        ("clean empty", "is not a Lexidet run"),
        ("run photos --classes cat --until lable", "unknown stage lable"),
        ("run photos --classes cat --until train-rpn", "train-rpn.enabled=true"),
        ("run photos --classes cat --val broken.json", "broken.json is not valid JSON"),
        ("run photos --classes cat --until propose --set propose.model=/no/such/model", "cannot load propose.model"),
        ("run photos --classes cat --out photos", "is not empty and is not a Lexidet run"),
        ("status empty", "is not a Lexidet run"),
        ("resume nowhere", "is not a Lexidet run"),
        ("predict empty photos --to predictions.json", "holds no trained detector"),
        ("predict broken.json photos --to predictions.json", "cannot load broken.json"),
        ("run photos --classes cat --recipe llmdet --set train.head=dense", "needs --set train.head=query"),
        ("run photos --classes cat --set llmdet.detector=some/model", "needs llmdet.enabled=true"),
        ("describe empty photos/chelsea.png", "holds no supervisor.safetensors"),
        ("describe empty broken.json", "broken.json"),
        ("export run --format coco --to broken.json", "run is not a Lexidet run"),
        ("score broken.json broken.json", "not valid JSON"),
    ],
)
def test_bad_input_prints_one_line_and_exits_with_1(arguments, message, photo_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.yaml").write_text("embed: {colour: red}")
    (tmp_path / "broken.json").write_text('{"images": [')
    out_option = ["--out", "run"] if arguments.startswith("run") and "--out" not in arguments else []
    assert main(arguments.split() + out_option) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
