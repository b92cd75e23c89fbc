"""The command line and the GPUs of the vLLM servers that a run starts."""

import json

import pytest

from lexidet.pipeline.execution.vllm_server import serve_replicas
from lexidet.pipeline.recipe import load_recipe

from ....support.chat_server import SERVE_COMMAND, write_vllm_executable


@pytest.mark.parametrize(
    "arguments, model_limit, expected_gpus, expected_length",
    [("", 262_144, ["2", "5"], None), ("--tensor-parallel-size 2", 2048, ["2,5"], 2048)],
)
def test_vllm_gets_a_sufficient_context_length_and_every_gpu(
    tmp_path, monkeypatch, arguments, model_limit, expected_gpus, expected_length
):
    write_vllm_executable(tmp_path, f'echo "$CUDA_VISIBLE_DEVICES $*"\n{SERVE_COMMAND}')
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"max_position_embeddings": model_limit}}))
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("lexidet.pipeline.execution.devices.DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    overrides = {"caption.vllm": str(tmp_path), "caption.model": str(tmp_path), "caption.vllm_args": arguments}
    with serve_replicas(load_recipe("gpu").apply_overrides(overrides).caption, tmp_path / "log.txt") as urls:
        commands = [line.split() for line in (tmp_path / "log.txt").read_text().splitlines()]
    assert [command[0] for command in commands] == expected_gpus and len(set(urls)) == len(expected_gpus)
    length = int(commands[0][commands[0].index("--max-model-len") + 1])
    # Qwen3-VL takes 576 tokens for the recipe's image, and the recipe's captions have up to 320.
    assert length == expected_length if expected_length else 576 + 320 < length <= 8192
