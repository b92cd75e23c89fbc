"""List a source tar's members. That takes a pass over the whole file, so a run caches the result."""

import gzip
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from ..errors import LexidetError, summarize_error
from ..io.atomic import atomic_write
from ..io.fingerprints import compute_fingerprint
from ..io.object_store import open_bytes


class TarMember(msgspec.Struct, array_like=True, gc=False):
    name: str
    offset: int
    size: int
    data: bytes | None = None  # only for the requested suffixes
    error: str = ""  # only in a final, unnamed member: why the scan stopped


class TarScanCache:
    """The scans in `directory`. New ones are staged until `commit_scans`, so that invalid input writes nothing."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.staging_directory = TemporaryDirectory(prefix="lexidet-")
        self.used_names = set()

    def commit_scans(self) -> None:
        """Save the new scans, and delete those of changed or removed tars."""
        with self.staging_directory as staging_path:
            for path in Path(staging_path).glob("*.gz"):
                with atomic_write(self.directory / path.name) as temporary_path:
                    shutil.move(path, temporary_path)
        for path in self.directory.glob("*.gz"):
            if path.name not in self.used_names:
                path.unlink()


def scan_tar(
    path: Path, suffixes: tuple[str, ...], max_bytes: int, scan_cache: TarScanCache | None
) -> Iterator[TarMember]:
    """Yield a tar's regular, visible files, with up to `max_bytes` of data for those with one of `suffixes`."""
    stat_result = path.stat()
    members = _read_members(path, stat_result.st_size, suffixes, max_bytes)
    if not scan_cache:
        yield from members
        return
    file_identity = str(path), stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns
    name = f"{compute_fingerprint(*file_identity, suffixes)}.jsonl.gz"
    scan_cache.used_names.add(name)
    if not (cache_path := scan_cache.directory / name).exists():
        with (
            atomic_write(cache_path := Path(scan_cache.staging_directory.name, name)) as temporary_path,
            gzip.open(temporary_path, "wb", 1) as file,
        ):
            file.writelines(msgspec.json.encode(member) + b"\n" for member in members)
    try:
        with gzip.open(cache_path) as file:
            yield from map(msgspec.json.Decoder(TarMember).decode, file)
    except (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise LexidetError(f"{cache_path} is damaged ({summarize_error(error)}); delete it and resume") from error


def _read_members(path: Path, size: int, suffixes: tuple[str, ...], max_bytes: int) -> Iterator[TarMember]:
    try:
        with open_bytes(path) as file, tarfile.open(fileobj=file, mode="r:", errors="backslashreplace") as tar:
            with suppress(tarfile.ReadError):  # reported below, as a missing end-of-archive marker
                while (member := tar.next()) and member.offset_data + member.size <= size:
                    tar.members.clear()  # type: ignore[attr-defined]  # tarfile would keep every header
                    if member.isreg() and not member.name.rpartition("/")[2].startswith("."):
                        content = tar.extractfile(member) if member.name.lower().endswith(suffixes) else None
                        yield TarMember(
                            member.name, member.offset_data, member.size, content and content.read(max_bytes)
                        )
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end-of-archive marker")  # tarfile treats a corrupt header as the end
    except (OSError, tarfile.TarError) as error:
        if getattr(error, "errno", None):  # a system error may be transient, so it must not be cached
            raise
        yield TarMember("", 0, 0, error=summarize_error(error))
