"""A real vLLM server, started by the run. `make test-vllm` installs it and sets `LEXIDET_VLLM`."""

import ipaddress
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lexidet.pipeline.graph.jobs import JobGraph
from lexidet.pipeline.storage.run_store import RunStore
from lexidet.schemas.records import read_kept_rows

from ..support.chat_server import API_KEY
from ..support.vllm_cpu import wrap_cpu_build

VLLM_ENVIRONMENT = os.environ.get("LEXIDET_VLLM")


@pytest.mark.skipif(not VLLM_ENVIRONMENT, reason="run `make test-vllm`")
def test_a_run_starts_vllm_on_loopback_captions_with_it_and_stops_it(tmp_path, photo_directory, build_command):
    run = tmp_path / "run"
    settings = {
        "caption.vllm": wrap_cpu_build(Path(VLLM_ENVIRONMENT), tmp_path / "vllm"),
        "caption.vllm_args": "--max-model-len 2048 --enforce-eager",
        "caption.max_tokens": 48,
    }
    arguments = build_command(
        "run", photo_directory, "--classes", "cat", "--out", run, "--until", "caption", settings=settings
    )
    environment = {
        **os.environ,
        "VLLM_API_KEY": API_KEY,
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_KVCACHE_SPACE": "2",
    }
    children, listening_addresses = set(), set()
    with subprocess.Popen(arguments, env=environment) as command:
        while command.poll() is None:
            with suppress(psutil.Error):
                children.update(psutil.Process(command.pid).children(recursive=True))
            child_pids = {process.pid for process in children}
            connections = psutil.net_connections("tcp")
            listening_addresses.update(
                connection.laddr.ip
                for connection in connections
                if connection.status == "LISTEN" and connection.pid in child_pids
            )
            time.sleep(2)
    assert command.returncode == 0
    assert listening_addresses and all(
        ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening_addresses
    )
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(children, timeout=5)[1])

    job_graph = JobGraph(RunStore(run))
    names = {
        row["id"]: row["name"]
        for shard in job_graph.shards
        for row in read_kept_rows(job_graph.get_result_path("ingest", shard))
    }
    rows = {
        names[row["id"]]: row
        for shard in job_graph.shards
        for row in read_kept_rows(job_graph.get_result_path("postprocess_captions", shard))
    }
    assert len(rows) == 6 and all(row["caption"].rstrip("\"'”").endswith(".") for row in rows.values())
    assert "cat" in rows["chelsea.png"]["caption"] and "motorcycle" in rows["motorcycle_left.png"]["caption"]
    assert rows["chelsea.png"]["similarity"] > 0.03  # SigLIP gives an unrelated text about 0 or less
    assert "POST /v1/chat/completions" in (run / "vllm-log.txt").read_text()
    assert not any(API_KEY.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())
