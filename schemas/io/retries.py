"""Retries with exponential backoff, for storage errors that can be transient."""

import errno
import random
import time
from collections.abc import Callable, Sequence

FILE_RETRY_DELAYS_SECONDS = (0.1, 0.4, 1.5)
TRANSIENT_ERRNOS = frozenset({
    errno.EAGAIN, errno.EBUSY, errno.ECONNABORTED, errno.ECONNRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.EINTR,
    errno.EIO, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH, errno.ENOTCONN, errno.ESTALE, errno.ETIMEDOUT,
})  # fmt: skip
_jitter = random.SystemRandom()  # independent of the seeded generator that training uses


def is_transient_error(error: BaseException) -> bool:
    """Return whether `error` reports a fault of a disk or network file system, not of the file's content."""
    return isinstance(error, OSError) and error.errno in TRANSIENT_ERRNOS


def call_with_retries[Result](
    operation: Callable[[], Result],
    is_retryable: Callable[[Exception], bool] = is_transient_error,
    delays: Sequence[float] | None = None,
) -> Result:
    """Call the idempotent `operation`, and retry a retryable failure after each of `delays`, in seconds.

    `delays` defaults to `FILE_RETRY_DELAYS_SECONDS`. The last attempt's exception propagates unchanged.
    """
    for delay in FILE_RETRY_DELAYS_SECONDS if delays is None else delays:
        try:
            return operation()
        except Exception as error:
            if not is_retryable(error):
                raise
        time.sleep(delay * _jitter.uniform(1, 1.25))
    return operation()
