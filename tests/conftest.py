"""Shared fixtures: sample photos, tiny random-weight models of the real classes, and pipeline runners."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

# Set before torch is imported. Test processes share the cores, so idle OpenMP threads must sleep instead of spinning.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

import pytest
import skimage
from hypothesis import settings as hypothesis_settings
from PIL import Image

from lexidet.flows import api
from lexidet.flows.driver.launch import run_locally
from lexidet.models import hub
from lexidet.pipeline.execution.local_executor import LocalExecutor
from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.planning.planner import WORDNET_SEARCH_PATHS
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_rows
from lexidet.stages.dictionary.wordnet import WordNet

hypothesis_settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # tests that compare results in fp32 need full fp32 precision on a GPU too

SAMPLE_IMAGE_DIRECTORY = Path(skimage.__file__).parent / "data"
PHOTO_NAMES = ("astronaut.png", "camera.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Isolate the tests from the user's own `LEXIDET_CACHE`."""
    with patch.dict(os.environ, LEXIDET_CACHE=str(tmp_path_factory.mktemp("cache"))):
        yield


@pytest.fixture
def on_cpu(monkeypatch):
    """Hide the GPU, for tests that pass CPU tensors to a model or require bitwise reproducible results."""
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("LEXIDET_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("needs the benchmark data; see docs/benchmarks.md")
    return directory


@pytest.fixture(scope="session")
def wordnet():
    for directory in WORDNET_SEARCH_PATHS:
        if (directory / "data.noun").exists():
            return WordNet(directory)
    pytest.skip("needs WordNet; run `make wordnet`")


@pytest.fixture(scope="session")
def sample_image_directory():
    return SAMPLE_IMAGE_DIRECTORY


@pytest.fixture
def photo_directory(tmp_path):
    directory = tmp_path / "photos"
    (directory / "nested").mkdir(parents=True)
    for index, name in enumerate(PHOTO_NAMES):
        shutil.copy(SAMPLE_IMAGE_DIRECTORY / name, directory / ("nested" if index % 2 else "") / name)
    return directory


@pytest.fixture(scope="session")
def write_coco():
    def write(path, root, boxes, captions=None):
        """Write a COCO file. `boxes` maps a file name to (class, xywh) pairs, and `captions` maps it to a text."""
        names = list(dict.fromkeys([*boxes, *(captions or {})]))
        classes = sorted({name for image_boxes in boxes.values() for name, _ in image_boxes})
        images = [
            {
                "id": index,
                "file_name": name,
                **dict(zip(("width", "height"), Image.open(root / name).size, strict=True)),
            }
            for index, name in enumerate(names)
        ]
        annotations = [
            {"image_id": names.index(name), "category_id": 7 * classes.index(label), "bbox": bbox}
            for name, image_boxes in boxes.items()
            for label, bbox in image_boxes
        ]
        annotations += [{"image_id": names.index(name), "caption": text} for name, text in (captions or {}).items()]
        categories = [{"id": 7 * index, "name": name} for index, name in enumerate(classes)]
        path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
        return path

    return write


@pytest.fixture(scope="session")
def save_tiny_model(tmp_path_factory):
    def save(model, pretrained_name):
        """Save `model` with the tokenizer and preprocessor files of `pretrained_name`, and return its directory."""
        directory = tmp_path_factory.mktemp("model")
        for path in hub.get_model_directory(pretrained_name).iterdir():
            if path.suffix != ".safetensors":
                shutil.copy(path, directory)
        model.save_pretrained(directory)
        return str(directory)

    return save


@pytest.fixture(scope="session")
def tiny_model_settings(save_tiny_model):
    """Return settings with which the whole graph runs in a few seconds. The labels are meaningless."""
    import torch
    import transformers

    torch.manual_seed(0)
    layer_sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower_config = {**layer_sizes, "intermediate_size": 32}
    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 8, 8], depths=[1, 1, 1, 1], out_features=["stage4"]
    )
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    detr = transformers.DetrConfig(
        backbone_config=resnet, d_model=32, num_queries=10, num_labels=1, init_std=0.3, **layers
    )
    detr = transformers.DetrForObjectDetection(detr)
    detr.class_labels_classifier.weight.data *= 0.01
    detr.class_labels_classifier.bias.data = torch.tensor([0.0, 0.5])
    backbone = save_tiny_model(
        transformers.Dinov2Model(transformers.Dinov2Config(**layer_sizes)), "facebook/dinov2-small"
    )
    training = {"model": backbone, "size": 112, "width": 32, "steps": 6, "batch_size": 2}
    return {
        "propose.detectors": [],
        "propose.model": save_tiny_model(detr, "facebook/detr-resnet-50"),
        "propose.size": 128,
        "embed.model": save_tiny_model(
            transformers.SiglipModel(transformers.SiglipConfig(text_config=tower_config, vision_config=tower_config)),
            "google/siglip-base-patch16-224",  # its vocabulary is an eighth of SigLIP 2's
        ),
        "label.threshold": 0.0,
        "label.min_score": 0.0,
        "caption.enabled": False,
        "ground.enabled": False,
        **{
            f"{stage}.{key}": value
            for stage in ("train", "train-rpn", "train-grounder")
            for key, value in training.items()
        },
    }


@pytest.fixture(scope="session")
def fused_settings(tiny_model_settings, tmp_path_factory):
    """As `tiny_model_settings`, with an open-vocabulary detector."""
    from .support.model_inputs import save_tiny_owl

    detector = save_tiny_owl(tmp_path_factory.mktemp("models") / "owl", "OwlViT")
    return tiny_model_settings | {"propose.detectors": [detector], "ground.enabled": True, "ingest.holdout": 0}


@pytest.fixture(scope="session", params=["GroundingDino", "MMGroundingDino"])
def tiny_grounding_dino(request, tmp_path_factory):
    """Return the directory of a tiny detector whose vocabulary is word0 to word59."""
    import torch
    import transformers

    torch.manual_seed(0)
    # BERT's special token ids.
    special_tokens = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokens = [special_tokens.get(index, f"[unused{index}]") for index in range(1030)]
    tokens += [f"word{index}" for index in range(60)]
    layer_sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    backbone_config = transformers.SwinConfig(
        embed_dim=8, depths=[1, 1, 1, 1], num_heads=[1, 1, 1, 1], window_size=2, out_indices=[2, 3, 4]
    )
    text_config = transformers.BertConfig(vocab_size=len(tokens), **layer_sizes)
    config = getattr(transformers, f"{request.param}Config")(
        backbone_config=backbone_config, text_config=text_config.to_dict(), d_model=32, num_queries=6,
        encoder_layers=1, decoder_layers=2, encoder_ffn_dim=32, decoder_ffn_dim=32, encoder_attention_heads=2,
        decoder_attention_heads=2, max_text_len=24, decoder_bbox_embed_share=False,
    )  # fmt: skip
    model = getattr(transformers, f"{request.param}ForObjectDetection")(config)
    for parameter in model.bbox_embed.parameters():
        parameter.data.normal_(std=0.05)
    image_processor = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 128, "longest_edge": 192})
    processor = transformers.GroundingDinoProcessor(
        image_processor, transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    )
    directory = tmp_path_factory.mktemp("dino")
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps({**config, "decoder_bbox_embed_share": True}))  # as in LLMDet's
    return directory


class RecordingExecutor(LocalExecutor):
    """Appends each finished job's (step, shard) to `executed_jobs`. `ingest` runs in this process too, for speed."""

    isolated_steps = frozenset()

    def __init__(self, job_graph, steps, executed_jobs):
        super().__init__(job_graph, steps)
        self.executed_jobs, self.thread_count = executed_jobs, 2

    def run_step(self, step):
        shards = self.pending_jobs.shards[step.name]
        try:
            super().run_step(step)
        finally:
            missing = set(self.job_graph.list_missing_shards(step))
            self.executed_jobs += [(step.name, shard) for shard in shards if shard not in missing]


@contextmanager
def record_local_jobs():
    """Make `lexidet.run` use the local executor, and yield the list of its jobs. tests/e2e covers Ray and Prefect."""
    executed_jobs = []

    def launch_steps(job_graph, steps, quiet):
        run_locally(RecordingExecutor(job_graph, steps, executed_jobs), quiet=True)

    with patch.object(api, "launch_steps", launch_steps):
        yield executed_jobs


@pytest.fixture(scope="session")
def use_local_executor():
    return record_local_jobs


@pytest.fixture
def executed_jobs():
    with record_local_jobs() as jobs:
        yield jobs


@pytest.fixture(scope="session")
def build_command():
    def build(*arguments, settings=None):
        assignments = [part for key, value in (settings or {}).items() for part in ("--set", f"{key}={value}")]
        return [str(Path(sys.executable).with_name("lexidet")), *map(str, arguments), *assignments]

    return build


@pytest.fixture(scope="session")
def run_cli(build_command):
    def run(*arguments, settings=None, code=0, env=None):
        environment = {**os.environ, **(env or {})}
        result = subprocess.run(
            build_command(*arguments, settings=settings), capture_output=True, text=True, timeout=900, env=environment
        )
        assert result.returncode == code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    return run


@pytest.fixture
def ingest(tmp_path, executed_jobs):
    def run_ingest(source, classes=None, out="ingested", val=None, recipe="default", **settings):
        """Run `ingest` and return each file's row by name. Sets the attributes `result` and `job_graph`."""
        changes = {f"ingest.{key}": value for key, value in settings.items()}
        run_ingest.result = api.run(source, tmp_path / out, classes, val, recipe, "ingest", changes)
        run_ingest.job_graph = job_graph = JobGraph(RunStore(tmp_path / out))
        paths = (job_graph.get_result_path("ingest", shard) for shard in job_graph.shards)
        return {row["name"]: row for path in paths for row in read_rows(path)}

    return run_ingest
