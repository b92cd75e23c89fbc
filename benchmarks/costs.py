"""Measure the wall time, CPU time and memory of a command and its processes."""

import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass
class CommandCost:
    seconds: float
    cpu_seconds: Counter  # by role: `command`, `driver`, `workers`, or Prefect's and Ray's `services`
    peak_memory: Counter  # the largest resident size of one process, in bytes, by role


def measure_command(*arguments: Any, settings: dict[str, Any] | None = None, pin_workers: bool = False) -> CommandCost:
    """Run `lexidet ARGUMENTS`. `pin_workers` pins each worker to one core, or a single worker would use two."""
    assignments = [f"--set={key}={value}" for key, value in (settings or {}).items()]
    start_time, cpu_seconds, peak_memory, roles = time.perf_counter(), {}, Counter(), {}
    command_process = psutil.Popen(
        [Path(sys.executable).with_name("lexidet"), *map(str, arguments), *assignments], stdout=subprocess.DEVNULL
    )
    while command_process.poll() is None:
        with suppress(psutil.Error, ProcessLookupError):
            for process in (command_process, *command_process.children(recursive=True)):
                if process == command_process or process.ppid() == command_process.pid:
                    roles[process] = "driver" if "lexidet.flows.driver" in process.cmdline() else "command"
                elif process.name().startswith("ray::Worker") or process not in roles:
                    roles[process] = "workers" if process.name().startswith("ray::Worker") else "services"
                cpu_seconds[process] = sum(process.cpu_times()[:2])
                peak_memory[roles[process]] = max(peak_memory[roles[process]], process.memory_info().rss)
            worker_pids = sorted(
                process.pid
                for process, role in roles.items()
                if role == "workers" and pin_workers and process.is_running()
            )
            for core, pid in zip(sorted(os.sched_getaffinity(0)), worker_pids, strict=False):
                for thread in psutil.Process(pid).threads():
                    os.sched_setaffinity(thread.id, [core])
        with suppress(psutil.TimeoutExpired):
            command_process.wait(1 if pin_workers else 0.25)  # polling costs CPU time too
    if command_process.returncode:
        sys.exit("the command failed")
    cpu_seconds_by_role = Counter()
    for process, seconds in cpu_seconds.items():
        cpu_seconds_by_role[roles[process]] += seconds
    return CommandCost(time.perf_counter() - start_time, cpu_seconds_by_role, peak_memory)


def remove_directory(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    return directory
