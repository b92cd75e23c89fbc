"""The `list_base_classes` step: the classes that have a human box in some training image."""

from ...schemas import rows
from ...schemas.records import read_kept_rows
from ...schemas.settings import Settings
from ..job import Job


class ListBaseClassesStep:
    name = rows.LIST_BASE_CLASSES

    def __init__(self, settings: Settings) -> None:
        pass

    def run(self, job: Job) -> list[rows.ClassRow]:
        images = (image for path in job.inputs[rows.INGEST] for image in read_kept_rows(path))  # one shard at a time
        names = {name for image in images if image["split"] == "train" for name in image["boxes"].name}
        return [{"name": name} for name in sorted(names)]
