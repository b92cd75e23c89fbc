"""The lock on a run in a bucket: an object that is written only with conditional puts, and expires unless renewed."""

import json
import secrets
import socket
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Self

from ...schemas.errors import LexidetError, RunLockedError
from ...schemas.io.object_store import RETRY_TIMEOUT_SECONDS, ConditionFailedError, call_storage, parse_object_address
from ...schemas.io.text import parse_json

LEASE_DURATION_SECONDS = 90
MAX_LOST_REPLIES = 5
RENEWALS_PER_LEASE = 9
READ_TIMEOUT_SECONDS = 5  # short enough to leave time for a renewal after a lost reply


class Lease:
    def __init__(self, path: Path, holder: str) -> None:
        """`holder` identifies a local lock that the caller holds, so an existing lease with that holder is stale."""
        self.path, self.holder, self.etag = path, holder, ""
        self.token = secrets.token_hex(16)  # identifies this lease's own writes
        self.last_renewal_time, self.is_lost, self.stop_event = 0.0, False, threading.Event()
        self.renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)

    def __enter__(self) -> Self:
        try:
            self._acquire_lease()
        except (ConditionFailedError, FileNotFoundError) as error:
            raise RunLockedError(f"{self.path.parent} is busy: another command has just acquired its lock") from error
        with suppress(ConditionFailedError):
            self._put_object(True, RETRY_TIMEOUT_SECONDS, IfNoneMatch="*")
            raise LexidetError(f"the storage of {self.path.parent} ignores conditional writes, so it cannot hold a run")
        self.renewal_thread.start()
        return self

    def _acquire_lease(self) -> None:
        try:
            response, content = self._get_object(RETRY_TIMEOUT_SECONDS)
        except FileNotFoundError:
            return self._write_lease(IfNoneMatch="*")
        # Both times are the server's, so no machine's clock matters.
        age = parsedate_to_datetime(response["ResponseMetadata"]["HTTPHeaders"]["date"]) - response["LastModified"]
        if content["holder"] not in (None, self.holder) and age.total_seconds() <= LEASE_DURATION_SECONDS:
            raise RunLockedError(
                f"{self.path.parent} is busy: a command on {content['host']} is working on it, "
                f"or died less than {LEASE_DURATION_SECONDS} s ago"
            )
        return self._write_lease(IfMatch=response["ETag"])

    def _get_object(self, retry_seconds: float) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the response for the lock object, and its content."""

        def read_object(client: Any) -> tuple[dict[str, Any], dict[str, Any]]:
            response = client.get_object(**parse_object_address(self.path))
            return response, parse_json(response["Body"].read(), self.path)

        return call_storage(self.path, read_object, retry_seconds, READ_TIMEOUT_SECONDS)

    def _put_object(self, is_held: bool, retry_seconds: float, **condition: str) -> None:
        start_time = time.monotonic()
        holder = self.holder if is_held else None
        body = json.dumps({"holder": holder, "host": socket.gethostname(), "time": time.time(), "token": self.token})
        self.etag = call_storage(
            self.path,
            lambda client: client.put_object(**parse_object_address(self.path), Body=body.encode(), **condition),
            retry_seconds,
            READ_TIMEOUT_SECONDS,
        )["ETag"]
        self.last_renewal_time = start_time

    def _write_lease(
        self, is_held: bool = True, retry_seconds: float = RETRY_TIMEOUT_SECONDS, **condition: str
    ) -> None:
        """Put the lock object. If `condition` fails on this lease's own unacknowledged write, overwrite that."""
        for _ in range(MAX_LOST_REPLIES):
            try:
                return self._put_object(is_held, retry_seconds, **condition)
            except ConditionFailedError:
                response, content = self._get_object(retry_seconds)
                if content.get("token") != self.token:
                    raise
                condition = {"IfMatch": response["ETag"]}
        raise LexidetError(f"{self.path}: the replies to {MAX_LOST_REPLIES} consecutive writes were lost")

    def _renew_periodically(self) -> None:
        while not self.stop_event.wait(LEASE_DURATION_SECONDS / RENEWALS_PER_LEASE):
            try:
                self._write_lease(retry_seconds=LEASE_DURATION_SECONDS / RENEWALS_PER_LEASE, IfMatch=self.etag)
            except ConditionFailedError, FileNotFoundError:
                self.is_lost = True
                return
            except LexidetError:  # an outage; `require_held` raises if it persists
                pass

    def require_held(self) -> None:
        """Raise if the lease is lost, or if two thirds of its duration have passed without a renewal."""
        if self.is_lost or time.monotonic() - self.last_renewal_time > LEASE_DURATION_SECONDS * 2 / 3:
            raise LexidetError(
                f"this command could not keep its lock on {self.path.parent}; resume the run to continue"
            )

    def __exit__(self, *_: object) -> None:
        self.stop_event.set()
        self.renewal_thread.join()
        with suppress(LexidetError, FileNotFoundError):  # an unreleased lease expires
            self._write_lease(
                is_held=False, retry_seconds=LEASE_DURATION_SECONDS / RENEWALS_PER_LEASE, IfMatch=self.etag
            )
