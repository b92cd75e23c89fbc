"""`score_files` and the `score` command, against pycocotools and lvis."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO as CocoDataset
from pycocotools.cocoeval import COCOeval

from lexidet.cli.main import build_parser
from lexidet.schemas.metrics import score_files
from lexidet.schemas.scoring import reference
from lexidet.schemas.scoring.protocols import COCO, LVIS, LVIS_FIXED

from ...support.scoring_inputs import save_json


@pytest.fixture
def cocoapi_paths(data):
    return [data / f"cocoapi/instances_val2014_{name}.json" for name in ("100", "fakebbox100_results")]


@pytest.fixture
def run_score_command(capsys):
    def run_command(*argv):
        capsys.readouterr()
        arguments = build_parser().parse_args(["score", *map(str, argv)])
        arguments.run_command(arguments)
        return capsys.readouterr().out

    return run_command


def test_metrics_equal_pycocotools(cocoapi_paths):
    ground_truth_path, results_path = cocoapi_paths
    coco_dataset = CocoDataset(ground_truth_path)
    evaluation = COCOeval(coco_dataset, coco_dataset.loadRes(str(results_path)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert list(score_files(ground_truth_path, results_path).values())[:12] == pytest.approx(evaluation.stats, abs=1e-9)


def test_coco_metrics_of_base_and_novel_classes_equal_pycocotools(cocoapi_paths, run_score_command):
    coco_dataset = CocoDataset(cocoapi_paths[0])

    def compute_stats(categories):
        evaluation = COCOeval(coco_dataset, coco_dataset.loadRes(str(cocoapi_paths[1])), "bbox")
        evaluation.params.catIds = categories
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        return evaluation.stats

    novel = coco_dataset.getCatIds(catNms=["cat", "dog", "teddy bear"])
    overall, novel, base = map(
        compute_stats, (list(coco_dataset.cats), novel, list(coco_dataset.cats.keys() - set(novel)))
    )
    for library, option in (("hotcoco", []), ("pycocotools", ["--reference"])):
        metrics = json.loads(run_score_command(*cocoapi_paths, "--json", "--novel", "Cat,dog,teddy_bear", *option))
        assert list(metrics.values())[:16] == pytest.approx([*overall, *base[:2], *novel[:2]], abs=1e-9)
        assert (metrics["library"], metrics["protocol"]) == (library, COCO.name)


def test_lvis_metrics_equal_the_lvis_package(data, tmp_path, monkeypatch):
    dataset, random = json.loads((data / "lvis/lvis_v0.5_val.json").read_text()), np.random.default_rng(0)
    used_category_ids = {annotation["category_id"] for annotation in dataset["annotations"]}
    # lvis is slow with many categories.
    dataset["categories"] = [category for category in dataset["categories"] if category["id"] in used_category_ids]
    dataset["annotations"][0]["ignore"] = 1
    ground_truth, results = save_json(tmp_path / "truth.json", dataset), []
    for annotation in dataset["annotations"] * 15:
        label = annotation["category_id"] if random.random() < 0.5 else int(random.choice(sorted(used_category_ids)))
        bbox = (annotation["bbox"] + random.normal(0, 0.1, 4) * np.tile(annotation["bbox"][2:], 2)).tolist()
        results.append(
            {"image_id": annotation["image_id"], "category_id": label, "bbox": bbox, "score": round(random.random(), 3)}
        )
    predictions, lvis = save_json(tmp_path / "predictions.json", results), reference.import_lvis()
    summaries = [score_files(ground_truth, predictions), score_files(ground_truth, predictions, reference=True)]
    monkeypatch.setattr(np, "float", float, raising=False)
    for max_dets, protocol, protocol_summaries in (
        (300, LVIS, summaries),
        (-1, LVIS_FIXED, [summary["fixed"] for summary in summaries]),
    ):
        evaluation = lvis.LVISEval(
            str(ground_truth), lvis.LVISResults(str(ground_truth), str(predictions), max_dets=max_dets), "bbox"
        )
        evaluation.run()
        expected = {
            name.removesuffix("@300"): None if value < 0 else value for name, value in evaluation.results.items()
        }
        for summary in protocol_summaries:
            assert {name: summary[name] for name in expected} == pytest.approx(expected, abs=1e-9)
            assert summary["protocol"] == protocol.name
    # The limit of 300 boxes per image has an effect on these results.
    assert abs(summaries[0]["AP"] - summaries[0]["fixed"]["AP"]) > 1e-3
    assert score_files(ground_truth, predictions, protocol="coco")["protocol"] == COCO.name


def test_score_command_prints_each_protocol_and_the_difference(cocoapi_paths, run_score_command, tmp_path):
    empty_results = save_json(tmp_path / "empty.json", [])
    lines = run_score_command(*cocoapi_paths, "--conditioned", 20, "--against", empty_results).splitlines()
    assert lines[0].startswith(COCO.name) and lines[1].startswith("AP 50.5 [")
    assert "at most 20 boxes an image" in lines[2] and lines[3].startswith("c-mAP ")
    assert lines[7].startswith("AP +50.5 [+")
    assert json.loads(run_score_command(cocoapi_paths[0], empty_results, "--json", "--reference"))["AP"] == 0
