"""S3-compatible storage. The rest of Lexidet refers to an object by the local path of its *mirror file*.

A mirror file is a copy of the object, or a placeholder: an unreadable sparse file of the same size. Its mtime is
derived from the object's ETag, so it changes exactly when the object does.
"""

import errno
import hashlib
import io
import os
import re
import stat
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import IO, Any

from ..errors import LexidetError, summarize_error
from .regular_files import open_regular_file
from .retries import call_with_retries
from .s3_errors import get_error_response, is_retryable_error, list_client_exceptions

BUCKET_PATH_MARKER = "/lexidet-buckets:/"  # precedes the bucket's name in a mirror path
URL_PATTERN = re.compile(
    r"(?P<scheme>[a-z][\w+.-]+(?:::[\w+.-]+)*):/+(?P<rest>.*)", re.IGNORECASE | re.ASCII | re.DOTALL
)
MAX_CONCURRENT_REQUESTS = 32
READ_TIMEOUT_SECONDS = 60
RETRY_TIMEOUT_SECONDS = 30
RETRY_DELAYS_SECONDS = (0.2, 0.5, 1, 2, *[4] * 7)
SOURCE_MTIME_KEY = "lexidet-source"  # in the metadata of a copied object
MULTIPART_THRESHOLD_BYTES = 4 * 2**30  # a single-request copy keeps its ETag; S3 allows up to 5 GB
READ_AHEAD_BYTES = 2**23
MAX_ETAG_MTIME_NS = 10**18  # every mirror file's mtime is before 2002, and no new file's is


class ConditionFailedError(LexidetError):
    """The precondition of a conditional write did not hold."""


def get_cache_directory() -> Path:
    return Path(os.environ.get("LEXIDET_CACHE") or "~/.cache/lexidet").expanduser().resolve()


def require_supported_scheme(location: str | Path) -> None:
    """Refuse a URL other than `s3://`, which would become a local directory such as `gs:`.

    `Path` collapses `gs://bucket` to `gs:/bucket`, so one slash is enough to match.
    """
    if (url := URL_PATTERN.fullmatch(str(location))) and url["scheme"].lower() != "s3":
        raise LexidetError(
            f"{url['scheme']}://{url['rest']}: {url['scheme']}:// URLs are not supported; use a local path, a mounted "
            "directory, or s3:// (with AWS_ENDPOINT_URL for S3-compatible storage)"
        )


def resolve_location(location: str | Path) -> Path:
    """Return an absolute path. `s3://bucket/key`, or another machine's mirror path, maps to the local mirror."""
    require_supported_scheme(location)
    # `Path` collapses `s3://` to `s3:/`.
    if match := re.match(f"(?:s3:/+|.*?{BUCKET_PATH_MARKER})(.+)", str(location), re.IGNORECASE | re.DOTALL):
        return Path(f"{get_cache_directory()}{BUCKET_PATH_MARKER}{match[1]}")
    return Path(location).expanduser().absolute()


def is_bucket_path(path: str | Path) -> bool:
    return BUCKET_PATH_MARKER in str(path)


def replace_mirror_paths(text: str) -> str:
    """Return `text` for display, with `s3://` URLs in place of mirror paths."""
    return text.replace(f"{get_cache_directory()}{BUCKET_PATH_MARKER}", "s3://") if BUCKET_PATH_MARKER in text else text


def parse_object_address(path: str | Path) -> dict[str, str]:
    bucket, _, key = os.path.normpath(path).partition(BUCKET_PATH_MARKER)[2].partition("/")
    return {"Bucket": bucket, "Key": key}


@cache
def _get_client(read_timeout: float = READ_TIMEOUT_SECONDS) -> Any:
    """Return the S3 client. Credentials, region and endpoint come from AWS's variables and files; none is stored."""
    import boto3
    from botocore.config import Config

    limits = {"connect_timeout": 10, "read_timeout": read_timeout, "max_pool_connections": 2 * MAX_CONCURRENT_REQUESTS}
    return boto3.Session().client("s3", config=Config(retries={"mode": "standard"}, **limits))


def call_storage[Result](
    path: str | Path,
    operation: Callable[[Any], Result],
    retry_seconds: float = RETRY_TIMEOUT_SECONDS,
    read_timeout: float = READ_TIMEOUT_SECONDS,
) -> Result:
    """Call `operation` with the client, and repeat it for up to `retry_seconds` after its first transient failure.

    botocore's own retries do not cover response bodies, and stop when a quota that all threads share is spent.
    An outage becomes a `LexidetError`, never an `OSError`, which would exclude an image.
    """
    deadline = None

    def is_retryable(error: Exception) -> bool:
        nonlocal deadline
        deadline = deadline or time.monotonic() + retry_seconds
        return is_retryable_error(error) and time.monotonic() < deadline

    try:
        return call_with_retries(lambda: operation(_get_client(read_timeout)), is_retryable, RETRY_DELAYS_SECONDS)
    except list_client_exceptions() as error:
        code, _ = get_error_response(error)
        if code in ("NoSuchKey", "404"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from error
        error_type = (
            ConditionFailedError if code in ("PreconditionFailed", "ConditionalRequestConflict") else LexidetError
        )
        raise error_type(f"s3://{'/'.join(parse_object_address(path).values())}: {summarize_error(error)}") from error


def _head_object(path: Path) -> dict[str, Any]:
    return call_storage(path, lambda client: client.head_object(**parse_object_address(path)))


def etag_to_mtime_ns(etag: str) -> int:
    """Return a mirror file's mtime. An object's LastModified has whole seconds, and would miss a quick change."""
    return int(hashlib.sha256(etag.strip('"').encode()).hexdigest(), 16) % MAX_ETAG_MTIME_NS


def is_placeholder(stat_result: os.stat_result) -> bool:
    return not stat_result.st_mode & stat.S_IRUSR


def make_placeholder(path: Path, size: int, mtime_ns: int) -> None:
    """Create a placeholder at `path`, unless a file exists there, as after a concurrent download."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IWUSR)
    except FileExistsError:
        return
    try:
        os.ftruncate(fd, size)
        os.utime(fd, ns=(mtime_ns, mtime_ns))
    finally:
        os.close(fd)


def upload_file(file: Path, path: Path) -> None:
    """Atomically upload `file` as the object of `path`, and set the mtime of `file` from the new ETag."""
    call_storage(
        path, lambda client: client.upload_file(str(file), **parse_object_address(path), Config=_make_transfer_config())
    )
    mtime_ns = etag_to_mtime_ns(_head_object(path)["ETag"])
    os.utime(file, ns=(mtime_ns, mtime_ns))


def upload_unsynced_files(paths: list[Path]) -> None:
    """Upload those of `paths` that the bucket lacks because a library wrote them directly to the mirror."""
    for path in paths:
        if is_bucket_path(path) and path.stat().st_mtime_ns >= MAX_ETAG_MTIME_NS:
            upload_file(path, path)


def download_file(path: Path, file: Path) -> None:
    def write_body(client: Any) -> str:
        response = client.get_object(**parse_object_address(path))
        with open(file, "wb") as output:
            output.writelines(response["Body"].iter_chunks(READ_AHEAD_BYTES))
        return response["ETag"]

    mtime_ns = etag_to_mtime_ns(call_storage(path, write_body))
    os.utime(file, ns=(mtime_ns, mtime_ns))


def is_object_copy(source: Path, path: Path) -> bool:
    """Return whether the object of `path` is an unchanged copy of the current object of `source`.

    Under SSE-KMS, or in several parts, a copy has an ETag of its own, so its metadata identifies the source.
    """
    source_mtime_ns = source.stat().st_mtime_ns
    try:
        return path.stat().st_mtime_ns == source_mtime_ns or (
            _head_object(path)["Metadata"].get(SOURCE_MTIME_KEY) == str(source_mtime_ns)
        )
    except FileNotFoundError:
        return False


def copy_object(source: Path, path: Path) -> None:
    """Copy the object of `source` to `path` on the server, unless `path` is already that copy."""
    if is_object_copy(source, path):
        return
    metadata = {"MetadataDirective": "REPLACE", "Metadata": {SOURCE_MTIME_KEY: str(source.stat().st_mtime_ns)}}
    call_storage(
        path,
        lambda client: client.copy(
            parse_object_address(source),
            **parse_object_address(path),
            ExtraArgs=dict(metadata),
            Config=_make_transfer_config(),
        ),
    )
    response = _head_object(path)
    path.unlink(missing_ok=True)
    make_placeholder(path, response["ContentLength"], etag_to_mtime_ns(response["ETag"]))


def delete_object(path: Path) -> None:
    call_storage(path, lambda client: client.delete_object(**parse_object_address(path)))


def _make_transfer_config() -> Any:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(multipart_threshold=MULTIPART_THRESHOLD_BYTES, use_threads=False)


def read_bytes(path: str | Path, offset: int = 0, size: int | None = None) -> bytes:
    """Return the contents of a file or an object, or `size` bytes of them from `offset`."""
    if not is_bucket_path(path):
        with open_regular_file(path) as file:
            file.seek(offset)
            return file.read(size)
    if size == 0:
        return b""
    range_arguments = {} if size is None else {"Range": f"bytes={offset}-{offset + size - 1}"}
    return call_storage(
        path, lambda client: client.get_object(**parse_object_address(path), **range_arguments)["Body"].read()
    )


def open_bytes(path: Path, buffer_size: int = READ_AHEAD_BYTES) -> IO[bytes]:
    """Open a file for binary reading. A placeholder is read from its object with ranged requests."""
    if is_bucket_path(path) and is_placeholder(stat_result := path.stat()):
        return io.BufferedReader(_S3ObjectReader(path, stat_result.st_size), buffer_size)
    return open_regular_file(path)


class _S3ObjectReader(io.RawIOBase):
    def __init__(self, path: Path, size: int) -> None:
        self.path, self.size, self.position = path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        data = read_bytes(self.path, self.position, max(min(len(buffer), self.size - self.position), 0))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)
