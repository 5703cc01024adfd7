"""Live models as back ends of `Detector`. A host's file is named after it, and has a `Model`."""

import importlib
from typing import Any

from torch import nn

from ...errors import InputError
from ...hosts import hosts_of, unwrapped
from ...hosts.final_scores import without_wrappers
from .base import LiveModel


def open_model(source: Any, device: Any) -> LiveModel:
    """The back end of a built model, which runs as it is."""
    model = without_wrappers(unwrapped(source))
    # The outermost class decides, as one host's detector may have another's backbone.
    for host in hosts_of([model]) if isinstance(model, nn.Module) else []:
        name = host.__name__.rpartition('.')[2]
        return importlib.import_module(f'.{name}', __name__).Model(source, device)
    raise InputError(
        f'Got a {type(source).__name__}: give a config, an exported file, a detector of '
        "MMDetection or torchvision, or Detectron2's DefaultPredictor."
    )
