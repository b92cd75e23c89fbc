"""Perceptual hashes in child processes, so that a decoder's crash or hang cannot stop planning."""

import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from queue import Empty, SimpleQueue

from ...schemas.errors import LexidetError
from ...schemas.images.decoding import BadImageError, decode_image
from .perceptual_hash import EMPTY_HASH, HASH_IMAGE_SIZE, compute_perceptual_hash

DECODE_TIMEOUT_SECONDS = 120  # for one image


class HashWorkerPool(ExitStack):
    """One process for each concurrent caller. Each exits with this context, or with its parent."""

    def __init__(self) -> None:
        super().__init__()
        self.idle_workers = SimpleQueue[Connection]()

    def compute_hash(self, data: bytes) -> bytes:
        """Return `EMPTY_HASH` for a bad image, which `ingest` then excludes with the reason."""
        try:
            worker = self.idle_workers.get_nowait()
        except Empty:
            worker = self._start_worker()
        try:
            worker.send_bytes(data)
            perceptual_hash = worker.recv_bytes()
        except EOFError, ConnectionError:
            return EMPTY_HASH
        self.idle_workers.put(worker)
        return perceptual_hash

    def _start_worker(self) -> Connection:
        parent_connection, child_connection = Pipe()
        with child_connection:
            # A new session keeps Ctrl-C from the child, and -P keeps the working directory off its module path.
            command = [sys.executable, "-P", "-m", __name__, str(child_connection.fileno())]
            process = self.enter_context(
                subprocess.Popen(command, pass_fds=[child_connection.fileno()], start_new_session=True)
            )
        self.callback(process.kill)
        try:
            self.enter_context(parent_connection).recv_bytes()
        except EOFError:
            raise LexidetError(f"`{' '.join(command[:-1])}` did not start, so no image can be read") from None
        return parent_connection


def _serve_requests(parent: Connection) -> None:
    perceptual_hash = b""  # the first message signals that the process has started
    while True:
        parent.send_bytes(perceptual_hash)
        data = parent.recv_bytes()
        signal.alarm(DECODE_TIMEOUT_SECONDS)  # SIGALRM ends the process
        try:
            perceptual_hash = compute_perceptual_hash(decode_image(data, 2 * HASH_IMAGE_SIZE).pixels)
        except BadImageError:
            perceptual_hash = EMPTY_HASH
        signal.alarm(0)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        _serve_requests(Connection(int(sys.argv[1])))
