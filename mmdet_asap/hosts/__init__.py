"""Puts our stages and layers into a framework's own models. Such a framework is a host.

A host is a subpackage with its framework's name, imported only when a model of it is met. It has:

    parts(model, network)     yields a `table.Part` for each module that we may replace
    set_gamma(model, gamma)   turns the RPNs to ASAP-NMS, and returns their paths
    final_scores(model)       returns the detector and its mixin for a rescorer, or None
    final_scores_parts(model) yields the parts that run a rescorer or thresholds
"""

import importlib
import logging
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

HOSTS = ['mmdet', 'detectron2', 'torchvision']


def hosts_of(modules: Iterable[Any]) -> list[ModuleType]:
    """Returns the hosts whose frameworks define a class of one of these objects."""
    kinds = {base for module in modules for base in type(module).__mro__}
    packages = {kind.__module__.partition('.')[0] for kind in kinds}
    if 'mmengine' in packages and 'mmdet' in sys.modules:  # a detector of the user's own
        packages.add('mmdet')
    return [importlib.import_module(f'.{name}', __name__) for name in HOSTS if name in packages]


def unwrapped(model: Any) -> Any:
    """Returns the model of Detectron2's DefaultPredictor, which is no module, or else `model`."""
    engine = sys.modules.get('detectron2.engine.defaults')
    return model.model if engine and isinstance(model, engine.DefaultPredictor) else model


def log(text: str, warns: bool = False) -> None:
    message, level = f'mmdet_asap: {text}', logging.WARNING if warns else logging.INFO
    if 'mmengine' in sys.modules:  # its users read its log
        importlib.import_module('mmengine.logging').print_log(message, 'current', level)
    else:
        logging.getLogger('mmdet_asap').log(level, message)
