"""Exceptions whose messages are shown to users without a traceback."""


class LexidetError(Exception):
    """An error that the user can fix. The message names the file or setting, and the cause."""


class RunLockedError(LexidetError):
    """Another command holds the run's lock."""


class ImagesFailedError(LexidetError):
    """Some images of a job raise an exception when run alone, while others pass. The job is not committed."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(reasons)  # in `args`, so that it survives pickling between processes
        self.reasons = reasons  # by image id


class AllImagesFailedError(LexidetError):
    """Every image of a job raises, and no image is known to pass, so the cause may be the model or the machine."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type's name if it has no message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
