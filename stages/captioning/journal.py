"""An append-only log of captions, which lets an interrupted shard resume without generating them again."""

import json
import threading
from pathlib import Path

from ...schemas.rows import CaptionRow


class CaptionJournal:
    """A JSON Lines file with one shard's finished captions. The shard's result is committed only when all finish."""

    def __init__(self, path: Path) -> None:
        self.path, self.lock = path, threading.Lock()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def read_rows(self) -> dict[str, CaptionRow]:
        rows_by_id = {}
        for line in self.path.read_bytes().splitlines():
            try:
                row = json.loads(line)
            except ValueError:  # a partial line from a killed process
                continue
            rows_by_id[row["id"]] = row
        return rows_by_id

    def append_row(self, row: CaptionRow) -> None:
        with self.lock, open(self.path, "a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(row)}")  # the leading newline terminates any partial line
