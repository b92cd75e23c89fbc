"""The interface of a step: one kind of job, which computes rows and knows nothing of where or when it runs."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

from ..schemas.rows import ImageRow, ResultRow, StepName
from ..schemas.settings import Settings
from .job import Job


class Step(Protocol):
    name: ClassVar[StepName[Any]]  # in result paths and fingerprints, and the same as in its `StepSpec`

    def __init__(self, settings: Settings) -> None:
        """Load the step's models. `settings` has only the values that the step's fingerprint covers."""

    def run(self, job: Job) -> Sequence[ResultRow]:
        """Return one row for each image, with a `status` and `reason` if it is not kept. Raise for an outage."""
        ...


class FollowingStep(Step, Protocol):
    """A step that can use the pixels that the step before it has decoded. Its `run` uses `Job.shared_rows`."""

    def run_batch(self, images: list[Any], views: list[Any], previous_rows: list[Any], /) -> Sequence[ImageRow]: ...
