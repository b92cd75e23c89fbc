"""The base class and the field types of the settings sections."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

Probability = Annotated[float, Field(ge=0, le=1)]
Pixels = Annotated[int, Field(ge=64, le=4096)]
Precision = Literal["auto", "fp32"]  # auto: half precision where the hardware has it


def split_commas(value: Any) -> Any:
    return [name.strip() for name in value.split(",") if name.strip()] if isinstance(value, str) else value


class SettingsSection(BaseModel):
    # A field's description is its attribute docstring. `use_attribute_docstrings` would add 30 ms to every command.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    not_fingerprinted: ClassVar[set[str]] = set()  # keys that `get_fingerprint_values` omits
    # Keys that it omits at their defaults, so that results stored before a key existed stay valid.
    fingerprinted_if_changed: ClassVar[set[str]] = set()

    def get_fingerprint_values(self) -> dict[str, Any]:
        fields = type(self).model_fields
        unchanged = {key for key in self.fingerprinted_if_changed if getattr(self, key) == fields[key].default}
        return self.model_dump(mode="json", exclude=self.not_fingerprinted | unchanged)
