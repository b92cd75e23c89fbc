"""The lifetime of a vLLM server that a run starts, with a mock in place of vLLM."""

import os
import subprocess
from contextlib import suppress

import psutil
import pytest

import lexidet

from ..support.chat_server import API_KEY, SERVE_COMMAND, write_gray_images, write_vllm_executable
from ..support.services import wait_until


def list_vllm_processes(environment):
    """Return the running mock vLLM process of `environment`, and its children."""
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            processes += [process] if process.environ().get("PATH", "").startswith(str(environment)) else []
    return processes


def test_vllm_exits_with_a_killed_run_and_no_caption_is_lost(tmp_path, build_command, executed_jobs, monkeypatch):
    environment, model, run = tmp_path / "env", tmp_path / "model", tmp_path / "run"
    image_directory = write_gray_images(tmp_path / "squares")
    (environment / "bin").mkdir(parents=True)
    model.mkdir()
    (model / "config.json").write_text("{}")
    monkeypatch.setenv("VLLM_API_KEY", API_KEY)
    settings = {"caption.vllm": str(environment), "caption.model": str(model), "caption.similarity": False}
    for script, match in [(None, "not an environment with vLLM"), ("exit 3", "stopped with code 3")]:
        if script:
            write_vllm_executable(environment, script)
        with pytest.raises(lexidet.LexidetError, match=match):
            lexidet.run(image_directory, run, "square", until="caption", settings=settings)

    write_vllm_executable(environment, SERVE_COMMAND)
    arguments = build_command(
        "run", image_directory, "--classes", "square", "--out", run, "--until", "caption", settings=settings
    )
    with subprocess.Popen(arguments, env={**os.environ, "FIRST_HANGING_SHADE": "7"}) as command:
        try:
            wait_until(lambda: sum(path.read_text().count("}") for path in run.glob("cache/captions/*/*")) == 7, 240)
            addresses = {
                connection.laddr.ip
                for process in list_vllm_processes(environment)
                for connection in process.net_connections()
            }
        finally:
            command.kill()
    assert addresses == {"127.0.0.1"}
    wait_until(lambda: not list_vllm_processes(environment), 15)

    result = lexidet.resume(run, "caption")
    assert result.stages["caption"]["kept"] == 12
    assert sorted((run / "vllm-log.txt").read_text().split()[1::2], key=int) == ["7", "8", "9", "10", "11"]
    wait_until(lambda: not list_vllm_processes(environment), 15)
    assert not any(API_KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
