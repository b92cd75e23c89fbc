"""Checks on a YAML event stream, made before any object is built from it."""

from dataclasses import dataclass, field

import yaml

MAX_YAML_DEPTH = 100  # libyaml's binding recurses in C, so deep nesting would crash the process
MAX_ALIAS_CHARACTERS = 4_000_000  # the total that aliases may expand to


@dataclass
class _Collection:
    anchor: str | None
    start_size: int
    is_mapping: bool
    child_count: int = 0
    keys: set[str] = field(default_factory=set)


def check_yaml_limits(text: str) -> None:
    """Raise `ValueError` for deep nesting, a large or recursive alias expansion, or a duplicate mapping key."""
    stack: list[_Collection] = []
    anchor_sizes: dict[str | None, int] = {}
    size = alias_size = 0  # in characters, with aliases expanded
    for event in yaml.parse(text, yaml.CBaseLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            collection = stack.pop()
            anchor_sizes[collection.anchor] = size - collection.start_size
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            _add_child(stack[-1], event)
        if isinstance(event, yaml.ScalarEvent):
            anchor_sizes[event.anchor] = len(event.value) + 1
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            if any(collection.anchor == event.anchor for collection in stack):
                raise ValueError(f"the alias *{event.anchor} refers to a value that contains it")
            size += anchor_sizes.get(event.anchor, 0)
            alias_size += anchor_sizes.get(event.anchor, 0)
            if alias_size > MAX_ALIAS_CHARACTERS:
                raise ValueError(f"its aliases expand to more than the limit of {MAX_ALIAS_CHARACTERS:,} characters")
        else:
            stack.append(_Collection(event.anchor, size, isinstance(event, yaml.MappingStartEvent)))
            size += 1
            if len(stack) > MAX_YAML_DEPTH:
                raise ValueError(f"it is nested more deeply than the limit of {MAX_YAML_DEPTH} levels")


def _add_child(parent: _Collection, event: yaml.NodeEvent) -> None:
    is_key = parent.is_mapping and parent.child_count % 2 == 0
    parent.child_count += 1
    if is_key and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
        if event.value in parent.keys:  # PyYAML would discard the first value
            line_number = event.start_mark.line + 1 if event.start_mark else "?"
            raise ValueError(f"the key {event.value[:80]!r} is repeated at line {line_number}")
        parent.keys.add(event.value)
