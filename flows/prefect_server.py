"""A temporary Prefect server for one command, on loopback: `python -m lexidet.flows.prefect_server SOCKET`.

Prefect's client can start one too, but only after importing the whole server itself, which doubles the start-up time.
"""

import asyncio
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from ..schemas.io.atomic import atomic_local_write
from ..schemas.io.object_store import get_cache_directory


def start_server() -> str:
    """Start the server and return its URL immediately. Requests queue in its socket until it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        subprocess.Popen(
            [sys.executable, "-m", __name__, str(listener.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
        )
        return f"http://127.0.0.1:{listener.getsockname()[1]}/api"


async def run_server(listener: socket.socket) -> None:
    database_path = Path(os.environ["PREFECT_HOME"], "prefect.db")
    # Overrides any database that the user has configured.
    os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = f"sqlite+aiosqlite:///{database_path}"
    import uvicorn
    from prefect.server.api.server import create_app

    await _create_database(database_path)
    app = create_app(ephemeral=True, webserver_only=True, final=True)
    # The app's lifespan runs services for schedules and history, which a single command does not need.
    await uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off")).serve([listener])


async def _create_database(database_path: Path) -> None:
    """Copy a cached empty database, or create and cache one. Its migrations are half of the server's start-up time."""
    from prefect.server.database import provide_database_interface

    template_path = get_cache_directory() / f"prefect-{version('prefect')}.db"
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        shutil.copyfile(template_path, database_path)
        return
    await provide_database_interface().create_db()
    with (
        suppress(OSError, sqlite3.Error),  # the template is optional, and the cache may be read-only
        closing(sqlite3.connect(database_path)) as connection,
        atomic_local_write(template_path) as temporary_path,
    ):
        connection.execute("VACUUM INTO ?", (str(temporary_path),))


if __name__ == "__main__":
    asyncio.run(run_server(socket.socket(fileno=int(sys.argv[1]))))
