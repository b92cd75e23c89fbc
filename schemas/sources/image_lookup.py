"""Find the image files that annotation files refer to, also by paths from another machine."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from ..errors import LexidetError
from ..images.decoding import IMAGE_SUFFIXES
from ..io.directory_index import IMAGE_FILE_TYPE, DirectoryIndex, get_prefix_range, list_parent_prefixes
from ..io.disk_dict import create_scratch_database
from ..io.text import escape_surrogates
from ..samples import Source, Split
from .source_warnings import UnsupportedFileError
from .split_names import find_path_split

IMAGE_DIRECTORIES = ("images", "JPEGImages", "data")
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(?:-|__)")  # Label Studio adds it to file names
ANNOTATION_DIRECTORY = re.compile(r"(?:annotations?|labels?|xmls?|jsons?)/$", re.IGNORECASE)
MAX_CANDIDATE_COUNT = 16


class AmbiguousImageError(LexidetError):
    """Several images match a listed path equally well."""


class ImagesNotFoundError(UnsupportedFileError):
    """None of the images that a file lists exists. If `is_required`, that is an error in a source directory too."""

    def __init__(self, path: Path, reason: str, is_required: bool = False) -> None:
        super().__init__(path, reason)
        self.is_required = is_required


def _split_stem(path: str) -> list[str]:
    """Return the components of `path` in reverse order, without the suffix of an image."""
    stem, dot, suffix = path.rpartition(".")
    return (stem if f"{dot}{suffix}".lower() in IMAGE_SUFFIXES else path).split("/")[::-1]


def _sanitize_name(base: str) -> str:
    """Return `base` without the differences that an upload or another file system introduces."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", base).replace(" ", "_")).casefold()


class ImageIndex:
    """The images of a DirectoryIndex by base name. A lookup takes logarithmic time, even if many share a name."""

    def __init__(self, directory_index: DirectoryIndex) -> None:
        self._database = create_scratch_database(
            "CREATE TABLE images (key TEXT, name TEXT, reversed_directory TEXT, PRIMARY KEY (key, name)) WITHOUT ROWID"
        )
        self._database.executemany("INSERT INTO images VALUES (?, ?, ?)", self._list_rows(directory_index))
        self._database.execute("CREATE INDEX directories ON images (key, reversed_directory)")

    @staticmethod
    def _list_rows(directory_index: DirectoryIndex) -> Iterator[tuple[str, str, str]]:
        for name in directory_index.list_files(IMAGE_FILE_TYPE):
            base, *directories = _split_stem(name)
            sanitized, reversed_directory = _sanitize_name(base), "/".join([*directories, ""])
            yield f"exact/{base}", name, reversed_directory
            yield f"sanitized/{sanitized}", name, reversed_directory
            if UPLOAD_PREFIX.match(sanitized):
                yield f"unprefixed/{UPLOAD_PREFIX.sub('', sanitized)}", name, reversed_directory

    def find_image(self, listed_name: str, scopes: Iterable[str], split: Split | None) -> str | None:
        """Return the best match for `listed_name` in the first of the directory prefixes `scopes` that has one.

        An image whose directory names another split than `split` never matches.
        """
        base, *directories = _split_stem(listed_name)
        sanitized = _sanitize_name(base)
        unprefixed = UPLOAD_PREFIX.sub("", sanitized)
        keys = dict.fromkeys([f"sanitized/{sanitized}", f"sanitized/{unprefixed}", f"unprefixed/{sanitized}"])

        def get_directory_split(name: str) -> Split | None:
            return find_path_split(name.rpartition("/")[0] + "/")

        def rank_candidate(name: str) -> tuple[int, bool, bool, bool]:
            image_directories = _split_stem(name)[1:]
            pairs = zip(image_directories, directories, strict=False)
            return (
                len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))),
                get_directory_split(name) == split,
                name.rpartition("/")[2] == listed_name.rpartition("/")[2],
                any(directory in IMAGE_DIRECTORIES for directory in image_directories),
            )

        for scope in scopes:
            for key in (f"exact/{base}", *(keys if sanitized else ())):
                names = self._list_candidates(key, scope, directories)
                if names := [name for name in names if not split or get_directory_split(name) in (split, None)]:
                    best, *others = sorted(names, key=rank_candidate, reverse=True)
                    for other in others:
                        if rank_candidate(other) == rank_candidate(best) and _split_stem(other) != _split_stem(best):
                            raise AmbiguousImageError(
                                f"{listed_name!r} matches several images, such as {best} and {other}"
                            )
                    return best
        return None

    def _list_candidates(self, key: str, scope: str, directories: list[str]) -> list[str]:
        """Return the images with `key` in `scope`; if there are too many, the best matches of `directories`."""
        condition, values = "key = ? AND name >= ? AND name < ?", (key, *get_prefix_range(scope))
        limit = f"LIMIT {MAX_CANDIDATE_COUNT}"
        rows = self._database.execute(f"SELECT name FROM images WHERE {condition} {limit}", values).fetchall()
        for length in range(len(directories), 0, -1) if len(rows) == MAX_CANDIDATE_COUNT else ():
            query = (
                f"SELECT name FROM images INDEXED BY directories WHERE {condition} "
                f"AND reversed_directory >= ? AND reversed_directory < ? {limit}"
            )
            directory_range = get_prefix_range("/".join([*directories[:length], ""]))
            if closer_rows := self._database.execute(query, (*values, *directory_range)).fetchall():
                return [name for (name,) in closer_rows]
        return [name for (name,) in rows]


class ImageLocator:
    """Locates images for all annotation files of one source."""

    def __init__(
        self, source: Source, image_directory: Path | None, directory_index: DirectoryIndex | None = None
    ) -> None:
        """`image_directory` is `ingest.images`. `directory_index` is given if the source is a directory."""
        self.source, self.image_directory, self._directory_index = source, image_directory, directory_index
        self._indexes: dict[Path, ImageIndex] = {}
        self._has_images: dict[str, bool] = {}  # by directory prefix

    @property
    def is_for_directory(self) -> bool:
        return self._directory_index is not None

    def _list_scopes(self, directory_index: DirectoryIndex, name: str) -> Iterator[str]:
        """Yield the parents of `name` up to the first that contains images; higher ones span other data sets."""
        for prefix in list_parent_prefixes(name):
            yield prefix
            if prefix not in self._has_images:
                self._has_images[prefix] = any(directory_index.list_files(IMAGE_FILE_TYPE, prefix=prefix))
            if self._has_images[prefix] and not ANNOTATION_DIRECTORY.search(prefix):
                return

    def get_index(self, root: Path) -> ImageIndex:
        if root not in self._indexes:
            self._indexes[root] = ImageIndex(
                self._directory_index
                if self._directory_index and self._directory_index.root == root
                else DirectoryIndex(root)
            )
        return self._indexes[root]

    def find_by_name(self, file: Path, listed_name: str, split: Split | None = None) -> Path | None:
        """Return the image that best matches the end of `listed_name`, in the nearest directory to `file`."""
        searches: list[tuple[Path, Iterable[str]]]
        if self._directory_index:
            root = self._directory_index.root
            searches = [(root, self._list_scopes(self._directory_index, name := file.relative_to(root).as_posix()))]
        else:
            name, parent = file.name, _get_parent(file.parent)
            directories = [file.parent, *(parent / directory for directory in IMAGE_DIRECTORIES)]
            searches = [(directory, [""]) for directory in directories if directory.is_dir()]
        if self.image_directory and self.image_directory.is_dir():
            searches.insert(0, (self.image_directory, [""]))
        for root, scopes in searches:
            required_split = split or (None if root == self.image_directory else find_path_split(name))
            if image := self.get_index(root).find_image(escape_surrogates(listed_name), scopes, required_split):
                return root / image
        return None

    def find_for_label_file(self, file: Path, listed_name: str = "") -> Path:
        """Return the image of a per-image annotation file: by the file's own name, or else by `listed_name`."""
        label_stem_path = (
            (file.relative_to(self._directory_index.root) if self._directory_index else file).with_suffix("").as_posix()
        )
        listed_name = listed_name.strip().replace("\\", "/")
        listed_path = Path(os.path.normpath(file.parent / listed_name))
        is_listed = listed_path.suffix.lower() in IMAGE_SUFFIXES and os.path.isfile(listed_path)  # noqa: PTH113
        is_local = is_listed and not Path(listed_name).is_absolute()
        if is_local and _split_stem(listed_name)[0] == _split_stem(label_stem_path)[0]:
            return listed_path
        try:
            image = self.find_by_name(file, label_stem_path)
            image = image or (listed_path if is_listed else listed_name and self.find_by_name(file, listed_name))
        except AmbiguousImageError as error:
            raise UnsupportedFileError(
                file, "images in several directories have its name; move it next to its image"
            ) from error
        if not image:
            raise ImagesNotFoundError(file, "no image has its name; set ingest.images to the directory of the images")
        return image


def _get_parent(directory: Path) -> Path:
    return directory.parent if directory.name not in ("", "..") else directory / ".."


class ImagePathResolver:
    """Resolves the image paths that one annotation file or table lists."""

    def __init__(
        self, locator: ImageLocator, file: Path, names: Sequence[str] = (), candidate_directories: Sequence[str] = ()
    ) -> None:
        """If one of `names` is in a candidate or conventional directory, all paths are relative to that directory."""
        self._locator, self._file = locator, file
        candidates = [
            base / name
            for name in [*candidate_directories, ".", "images", "data"]
            for base in (file.parent, file.parent.parent)
        ]
        self.directory = next(
            (
                directory
                for directory in filter(None, [locator.image_directory, *candidates])
                if any(os.path.isfile(directory / name) for name in names)  # noqa: PTH113 - accepts overlong names
            ),
            None,
        )
        self._listed_by_image: dict[Path, str] = {}
        self._missing_count, self._first_missing = 0, ""

    @cached_property
    def _exact_directories(self) -> list[Path]:
        candidates = [self._locator.image_directory, self._file.parent / "images", self._file.parent]
        return [directory for directory in candidates if directory and directory.is_dir()]

    def use_directory_as_root(self) -> None:
        """Make the image directory the source's root, if the annotation file is the whole source."""
        if self.directory and not self._locator.is_for_directory:
            self._locator.source.root = self.directory

    def resolve_name(self, listed_name: str, split: Split | None = None) -> str | None:
        """Return the sample name of `listed_name`, or None if a search by name finds no such image."""
        if self.directory:
            return self._locator.source.get_relative_name(self.directory / listed_name)
        exact_paths = (
            directory / listed_name for directory in self._exact_directories if not listed_name.startswith("/")
        )
        try:
            image = next(filter(os.path.isfile, exact_paths), None)
            image = image or self._locator.find_by_name(self._file, listed_name, split)
        except AmbiguousImageError as error:
            raise LexidetError(f"{self._file}: {error}; set ingest.images to the intended directory") from error
        if not image:
            self._missing_count, self._first_missing = self._missing_count + 1, self._first_missing or listed_name
            return None
        if (previous_name := self._listed_by_image.setdefault(image, listed_name)) != listed_name:
            raise LexidetError(
                f"{self._file}: {previous_name!r} and {listed_name!r} both match {image}; correct their paths"
            )
        return self._locator.source.get_relative_name(image)

    def report_missing(self, is_required: bool = False) -> None:
        """Warn of unresolved images, or raise ImagesNotFoundError if none resolved. Call after `resolve_name`."""
        hint = "set ingest.images to the directory of the images"
        if self._missing_count and not self._listed_by_image:
            raise ImagesNotFoundError(
                self._file, f"none of its images, such as {self._first_missing}, was found; {hint}", is_required
            )
        if self._missing_count:
            reason = (
                f"{self._missing_count:,} of its entries were skipped: no image matches, as for {self._first_missing}"
            )
            self._locator.source.add_warning(self._file, reason)
