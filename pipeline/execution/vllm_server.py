"""Start `vllm serve` from its own Python environment, on loopback, and guarantee that it is terminated."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...models import hub
from ...models.captioners.openai_client import CaptionServerError, create_client
from ...schemas.errors import LexidetError
from ...schemas.io.text import read_json
from ...schemas.settings import CaptionSettings
from .devices import list_visible_gpus

STARTUP_TIMEOUT_SECONDS = 1800  # a 72B model loads and compiles for many minutes
SHUTDOWN_TIMEOUT_SECONDS = 15
# Runs its arguments, and kills their whole process group once its standard input closes. This process holds the pipe's
# write end, which the operating system closes however the process exits.
WATCHDOG_SCRIPT = 'exec 3<&0; (read _ <&3; kill -s KILL 0) & exec "$@" </dev/null 3<&-'
SINGLE_TILE_ARGUMENTS = ("--mm-processor-kwargs", '{"do_image_splitting": false}')  # for SmolVLM, as in process
# Without these, vLLM reserves memory for the largest video that the model accepts.
SINGLE_IMAGE_ARGUMENTS = ("--limit-mm-per-prompt", '{"image": 1, "video": 0}')
TILE_TOKENS = 4096  # for models that cut an image into tiles, and for the chat template
PATCH_SIZE = 14  # pixels; other models take at most one token for each patch
PARALLEL_OPTION_PATTERN = re.compile(r"-(tp|pp|dp)|--(tensor|pipeline|data)[-_]p|--config(=|$)")


def _find_executable(environment: Path) -> Path:
    executable = environment / "bin" / "vllm"
    if not os.access(executable, os.X_OK):
        raise LexidetError(
            f"caption.vllm={environment} is not an environment with vLLM in it: there is no {executable}"
        )
    return executable


def compute_max_model_length(settings: CaptionSettings) -> int:
    """Return a context length that holds one request. vLLM's default is the model's, whose cache may fill a GPU."""
    image_tokens = TILE_TOKENS + (settings.image_size // PATCH_SIZE) ** 2
    length = image_tokens + len(settings.prompt.encode()) + settings.max_tokens
    config = read_json(hub.get_model_directory(settings.model) / "config.json")
    model_limit = (config.get("text_config") or config).get("max_position_embeddings")
    return min(length, model_limit or length)  # vLLM rejects a length above the model's limit


def _list_replica_gpus(settings: CaptionSettings) -> list[str]:
    """Return a GPU for each replica, or none if one server is to see every device."""
    is_user_configured = any(PARALLEL_OPTION_PATTERN.match(argument) for argument in shlex.split(settings.vllm_args))
    return [] if is_user_configured else list_visible_gpus()


@contextmanager
def serve_replicas(settings: CaptionSettings, log_path: Path) -> Iterator[list[str]]:
    """Start a server on each GPU, and yield their URLs once all of them respond."""
    gpus, urls = _list_replica_gpus(settings) or [None], []
    log_path.write_bytes(b"")
    with ExitStack() as stack:
        for group in (gpus[:1], gpus[1:]):  # the first fills the compilation cache that the others read
            started = [stack.enter_context(_start_server(settings, log_path, gpu)) for gpu in group]
            for process, url in started:
                _wait_until_ready(process, url, settings, log_path)
                urls.append(url)
        yield urls


@contextmanager
def _start_server(
    settings: CaptionSettings, log_path: Path, gpu: str | None
) -> Iterator[tuple[subprocess.Popen[bytes], str]]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = Path(settings.vllm or "")
    command = [
        *(str(_find_executable(environment)), "serve", str(hub.get_model_directory(settings.model))),
        *(SINGLE_TILE_ARGUMENTS if hub.read_model_type(settings.model) in ("idefics3", "smolvlm") else ()),
        *("--max-model-len", str(compute_max_model_length(settings)), *SINGLE_IMAGE_ARGUMENTS),
        *shlex.split(settings.vllm_args),  # the last value of a repeated option applies
        *("--served-model-name", settings.model_name, "--host", "127.0.0.1", "--port", str(port)),
    ]
    with open(log_path, "ab") as log_file:
        process = subprocess.Popen(
            ["/bin/sh", "-c", WATCHDOG_SCRIPT, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=_build_environment(environment / "bin") | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {}),
            process_group=0,
        )
    with process:
        try:
            yield process, f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(SHUTDOWN_TIMEOUT_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _build_environment(bin_directory: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    return {
        **inherited,
        "PATH": os.pathsep.join([str(bin_directory), os.environ.get("PATH", os.defpath)]),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        # Its workers communicate over loopback too.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _wait_until_ready(process: subprocess.Popen[bytes], url: str, settings: CaptionSettings, log_path: Path) -> None:
    client, deadline = create_client(url, settings), time.monotonic() + STARTUP_TIMEOUT_SECONDS
    with client.http_client:
        while process.poll() is None:
            with suppress(CaptionServerError):
                client.send_request("models")
                return
            if time.monotonic() > deadline:
                raise LexidetError(
                    f"vLLM did not respond within {STARTUP_TIMEOUT_SECONDS // 60} minutes; see {log_path}"
                )
            time.sleep(0.25)
    raise LexidetError(f"vLLM stopped with code {process.returncode} during start-up; see {log_path}")
