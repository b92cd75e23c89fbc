"""Types that the views share."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

TemplateContext = dict[str, Any]


class PagedQuery(BaseModel):
    page: int = Field(default=1, ge=1, le=10**7)

    def get_offset(self, page_size: int) -> int:
        return page_size * (self.page - 1)

    def slice_page[Item](self, items: list[Item], page_size: int) -> list[Item]:
        return items[self.get_offset(page_size) :][:page_size]


@dataclass(frozen=True)
class ChartBar:
    label: str
    value: float
    url: str
    is_flagged: bool = False
