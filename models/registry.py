"""A registry of classes by name, filled by a class decorator."""

from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from pkgutil import iter_modules
from typing import Any


class Registry[Base]:
    """Subclasses of `Base` by name.

    The first lookup imports every module of `package`, so a decorated class in that package needs no other reference.
    """

    def __init__(self, package: str | None = None) -> None:
        self._package = package
        self._registered: dict[str, Any] = {}

    def register[Class: type[Any]](self, *names: str) -> Callable[[Class], Class]:
        """Return a decorator that registers a class under each of `names`."""

        def register_class(model_class: Class) -> Class:
            if duplicates := self._registered.keys() & names:
                raise ValueError(f"cannot register {model_class.__name__}: {min(duplicates)!r} is already registered")
            for name in names:
                self._registered[name] = model_class
            return model_class

        return register_class

    @cached_property
    def _classes(self) -> dict[str, type[Base]]:
        if self._package:
            for module in iter_modules(import_module(self._package).__path__):
                import_module(f"{self._package}.{module.name}")
        return self._registered

    def __getitem__(self, name: str) -> type[Base]:
        return self._classes[name]

    def get(self, name: str) -> type[Base] | None:
        return self._classes.get(name)

    def get_name(self, model_class: type[Base]) -> str:
        """Return the first name of `model_class`, or of its nearest registered base class."""
        return next(name for base in model_class.__mro__ for name, entry in self._classes.items() if entry is base)
