"""Serve a run's dashboard with the real command."""

import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil

SERVE_SCRIPT = (  # runs the CLI with the heavy packages made unimportable
    "import sys; sys.modules.update(dict.fromkeys(['torch', 'ray', 'prefect', 'transformers']))\n"
    "from lexidet.cli.main import main; sys.exit(main())"
)


@contextmanager
def serve_dashboard(*arguments):
    command = [sys.executable, "-c", SERVE_SCRIPT, "dashboard", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url_match = re.search(r"(http://[\d.:]+)/\?token=[\w-]+", process.stdout.readline())
            with httpx.Client(base_url=url_match[1], trust_env=False, timeout=60) as client:
                client.printed_url, client.origin, client.process = (
                    url_match[0],
                    url_match[1],
                    psutil.Process(process.pid),
                )
                client.get(client.printed_url)
                yield client
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)


def wait_for_page(server, path, expected_text):
    """Return the page at `path` once the run is indexed and the page contains `expected_text`."""
    deadline = time.monotonic() + 60
    while expected_text not in (text := server.get(path).text) or "Reading the run" in text:
        assert time.monotonic() < deadline, text
        time.sleep(0.1)
    return text
