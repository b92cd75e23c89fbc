"""Real servers on loopback, and helpers for the processes that tests start."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image

from lexidet.flows.driver.launch import NO_TELEMETRY_ENVIRONMENT, kill_session

BIN_DIRECTORY = Path(sys.executable).parent
FAULTS_DIRECTORY = Path(__file__).with_name("faults")  # on PYTHONPATH, it enables fault injection


def wait_until(condition, timeout_seconds=300):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout_seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_responding(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code < 500


@contextmanager
def run_service(command, cwd=None, **environment):
    """Yield a process, and kill it and its descendants when the block exits. pytest captures its output."""
    environment = {**os.environ, **NO_TELEMETRY_ENVIRONMENT, **environment}
    process = subprocess.Popen(list(map(str, command)), env=environment, cwd=cwd, start_new_session=True)
    try:
        yield process
    finally:
        descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
        kill_session(process.pid)
        process.wait()
        wait_until(lambda: not any(map(is_alive, descendants)), 30)  # a driver has its own session, and exits by itself


class PrefectServer:
    def __init__(self, process, port, home):
        self.process, self.url = process, f"http://127.0.0.1:{port}/api"
        self.environment = {"PREFECT_API_URL": self.url, "PREFECT_HOME": str(home), **NO_TELEMETRY_ENVIRONMENT}

    def list_objects(self, kind, **filters):
        return httpx.post(f"{self.url}/{kind}/filter", json=filters, trust_env=False, timeout=60).json()

    def list_flow_runs(self, run_directory):
        """Return the flow runs whose `run` parameter is `run_directory`, each with its flow's name under `flow`."""
        names = {flow["id"]: flow["name"] for flow in self.list_objects("flows")}
        runs = self.list_objects("flow_runs", sort="START_TIME_ASC")
        return [
            {**flow_run, "flow": names[flow_run["flow_id"]]}
            for flow_run in runs
            if flow_run["parameters"].get("run") == str(run_directory)
        ]


@contextmanager
def run_prefect_server(home):
    port = find_free_port()
    command = [BIN_DIRECTORY / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"]
    with run_service(command, PREFECT_HOME=str(home)) as process:
        server = PrefectServer(process, port, home)
        wait_until(lambda: is_responding(f"{server.url}/health"))
        yield server


@contextmanager
def run_ray_cluster():
    """Yield a token-protected cluster whose head has no CPUs. `add_worker_node` adds a node with fault injection."""
    token = os.urandom(16).hex()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir="/tmp") as temporary_directory:
        settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
        for name, value in {**NO_TELEMETRY_ENVIRONMENT, **settings, "RAY_TMPDIR": temporary_directory}.items():
            patch.setenv(name, value)
        from ray.cluster_utils import Cluster

        node_options = {"object_store_memory": 80 * 2**20, "include_dashboard": False, "include_log_monitor": False}
        health_check_config = {
            "health_check_initial_delay_ms": 0,
            "health_check_period_ms": 500,
            "health_check_failure_threshold": 4,
        }
        cluster = Cluster(shutdown_at_exit=False)

        def add_worker_node(cpus=1, gpus=0):
            with pytest.MonkeyPatch.context() as node_patch:
                node_patch.setenv("PYTHONPATH", str(FAULTS_DIRECTORY), prepend=os.pathsep)
                return cluster.add_node(num_cpus=cpus, num_gpus=gpus, **node_options)

        cluster.add_worker_node = add_worker_node
        try:
            cluster.add_node(num_cpus=0, _system_config=health_check_config, **node_options)
            cluster.environment = {"RAY_ADDRESS": cluster.address, "RAY_AUTH_TOKEN": token}
            yield cluster
        finally:
            cluster.shutdown()


def get_s3_environment(port, access_key, secret_key):
    """Return variables that point boto3 at a loopback port, and at no other source of credentials."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": secret_key,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@contextmanager
def run_seaweedfs(directory):
    """Start an S3 server, and yield its process and the environment variables for its clients."""
    program = os.environ.get("LEXIDET_WEED") or shutil.which("weed", path=f"{BIN_DIRECTORY.parent}/share/seaweedfs/bin")
    if not program:
        pytest.skip("needs SeaweedFS; run `make seaweedfs`")
    keys = {"accessKey": "lexidet", "secretKey": os.urandom(16).hex()}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": find_free_port() for part in parts for kind in ("", ".grpc")}
    options = {
        **ports,
        **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1"),
        "dir": directory,
        "s3.config": directory / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 100,
        "volume.minFreeSpace": "0",
    }
    environment = get_s3_environment(ports["s3.port"], keys["accessKey"], keys["secretKey"])
    command = [program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
    with run_service(command, cwd=directory) as process:
        wait_until(lambda: is_responding(environment["AWS_ENDPOINT_URL"]) or process.poll() is not None)
        assert process.poll() is None
        yield process, environment


@contextmanager
def serve_in_thread(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        yield server
        server.shutdown()


def build_wheel(checkout, directory):
    script = f"from setuptools.build_meta import build_wheel; build_wheel({str(directory)!r})"
    subprocess.run([sys.executable, "-I", "-c", script], cwd=checkout, check=True)
    return next(directory.glob("*.whl"))


def write_crops(directory, sample_image_directory, count):
    """Write `count` distinct 128 x 128 crops of one photo, named `0.jpg`, `1.jpg` and so on."""
    directory.mkdir()
    astronaut = Image.open(sample_image_directory / "astronaut.png")
    for index in range(count):
        astronaut.crop((index % 200, index // 200, 512, 512)).resize((128, 128)).save(directory / f"{index}.jpg")
    return directory
