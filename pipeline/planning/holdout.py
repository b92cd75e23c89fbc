"""Choose the validation images. Near copies, and with `ingest.group_by` a directory's images, stay on one side."""

import numpy as np

from .perceptual_hash import PerceptualHashIndex

HELD_OUT, NEW, TRAINED_ON = range(3)  # an image's state in the previous plan, in the order of selection
# Each search is a pass over all images, and the frames of a long video may all be one group.
MAX_REJECTED_GROUPS = 2000
MAX_WASTED_SEARCHES = 30_000


def select_holdout(
    count: int, states: np.ndarray, hashes: PerceptualHashIndex, directories: np.ndarray | None, keep_splits: bool
) -> np.ndarray:
    """Return an (N,) mask of about `count` held-out images, in whole groups. Images are ordered by id.

    With `keep_splits`, only `NEW` images are assigned, even if that leaves the result far from `count`.
    """
    held_out, half_count = (states == HELD_OUT) & keep_splits, len(states) // 2
    order = np.flatnonzero(states == NEW) if keep_splits else np.argsort(states, kind="stable")
    if not len(order):
        return held_out
    _hold_out_new_neighbors(held_out, states == NEW, _GroupFinder(hashes, directories))
    total = int(held_out.sum())
    # Small groups make a more varied sample. Large ones are taken only if the small ones are too few.
    for max_size, target in ((count, count), (half_count, (count + 1) // 2)):
        finder, rejected_count = _GroupFinder(hashes, directories), 0
        for seed in order.tolist():
            if total >= target or rejected_count > MAX_REJECTED_GROUPS:
                break
            if held_out[seed] or finder.too_large[seed]:
                continue
            group = finder.find_group(seed, max_size)
            added_count = int((~held_out[group]).sum())
            if (
                group
                and total + added_count < len(states)
                and not (states[seed] == NEW and TRAINED_ON in states[group])
            ):
                held_out[group] = True
                total += added_count
            else:
                rejected_count += 1
    return held_out


def _hold_out_new_neighbors(held_out: np.ndarray, is_new: np.ndarray, finder: _GroupFinder) -> None:
    """Add the new neighbors of held-out images, then theirs, until half of all images are held out."""
    frontier = np.flatnonzero(held_out)
    while len(frontier):
        added = np.zeros_like(held_out)
        for index in frontier.tolist():
            added[finder.list_neighbors(index)] = True
        added &= is_new & ~held_out
        held_out |= added
        frontier = np.flatnonzero(added & (2 * held_out.sum() < len(held_out)))


class _GroupFinder:
    def __init__(self, hashes: PerceptualHashIndex, directories: np.ndarray | None) -> None:
        self.hashes, self.remaining_searches = hashes, MAX_WASTED_SEARCHES
        self.too_large = np.zeros(len(hashes), dtype=bool)
        self.directories = np.arange(len(hashes)) if directories is None else directories
        self.directory_order = np.argsort(self.directories, kind="stable")
        self.sorted_directories = self.directories[self.directory_order]

    def list_directory(self, index: int) -> np.ndarray:
        start, end = (self.sorted_directories.searchsorted(self.directories[index], side) for side in ("left", "right"))
        return self.directory_order[start:end]

    def list_near_duplicates(self, index: int) -> np.ndarray:
        return np.flatnonzero(self.hashes.match_near_duplicates(self.hashes.vectors[index]))

    def list_neighbors(self, index: int) -> np.ndarray:
        return np.concatenate([self.list_directory(index), self.list_near_duplicates(index)])

    def find_group(self, seed: int, max_size: int) -> list[int]:
        """Return the images that must share the split of `seed`, or none if they are more than `max_size`."""
        is_member, members = np.zeros(len(self.hashes), dtype=bool), []

        def add_directories(indices: np.ndarray) -> bool:
            """Return whether the group is still acceptable."""
            for index in indices:
                if not is_member[index]:
                    added = self.list_directory(index)
                    is_member[added] = True
                    members.extend(added.tolist())
            return len(members) <= max_size and not self.too_large[indices].any()

        search_count, is_acceptable = 0, add_directories(np.array([seed]))
        while is_acceptable and search_count < len(members):
            is_acceptable = add_directories(self.list_near_duplicates(members[search_count]))
            search_count += 1
            is_acceptable &= search_count <= max(self.remaining_searches, 1)
        if is_acceptable:
            return members
        self.too_large |= is_member
        self.remaining_searches -= search_count
        return []


def find_near_duplicates(candidates: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the (N, 63) perceptual hashes `candidates` that match any of the (M, 63) `references`."""
    hashes, is_duplicate = PerceptualHashIndex(candidates), np.zeros(len(candidates), dtype=bool)
    for reference in references:
        is_duplicate |= hashes.match_near_duplicates(reference)
    return is_duplicate
