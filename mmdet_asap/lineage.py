"""Tells which framework an object comes from, without importing any."""

from typing import Any


def lineage(thing: Any) -> set[tuple[str, str]]:
    """The package and the name of its class, and of each base."""
    return {(kind.__module__.partition('.')[0], kind.__name__) for kind in type(thing).__mro__}


def unwrapped(model: Any) -> Any:
    """The model of Detectron2's DefaultPredictor, which is no module. Anything else is itself."""
    return model.model if ('detectron2', 'DefaultPredictor') in lineage(model) else model
