"""Names that are loaded on first use, so that a short run pays only for what it needs."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def on_first_use(
    names: dict[str, Any], homes: Mapping[str, str], package: str | None = None
) -> Callable[[str], Any]:
    """A `__getattr__` for the module whose globals are `names`.

    `homes` gives the module that has each name, within the package. A name that is its own home
    stands for that module.
    """

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")
        module = import_module(f"{package or names['__spec__'].parent}.{homes[name]}")
        names[name] = module if name == homes[name] else getattr(module, name)
        return names[name]

    return load
