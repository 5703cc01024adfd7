"""How the benchmark builds, runs and times the detectors of Detectron2 and torchvision.

A host's file is named after its package, and has a `Subject`. None of them needs MMDetection.
"""

import ast
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_TORCHVISION_NAME = re.compile(
    r'(fasterrcnn|maskrcnn|keypointrcnn|retinanet|fcos|ssd(lite)?\d+)_(resnet|mobilenet|vgg)\w*'
)
_DETECTRON2_LINE = re.compile(rb'^((MODEL|_BASE_) *:|(from|import) detectron2\b)', re.MULTILINE)


def host_of(name: str) -> str | None:
    """The package whose model or config this is. None stands for MMDetection."""
    path = Path(name).expanduser()
    if path.is_file():
        if _DETECTRON2_LINE.search(path.read_bytes()):
            return 'detectron2'
    elif _TORCHVISION_NAME.fullmatch(name):
        return 'torchvision'
    elif path.suffix == '.yaml' and find_spec('detectron2'):  # a name in its model zoo
        return 'detectron2'
    if find_spec('mmdet'):
        return None
    # A lazy config may import only other configs, and a model may be the user's own.
    host = 'detectron2' if path.suffix else 'torchvision'
    return host if find_spec(host) else None


def literal_options(assignments: Sequence[str]) -> dict[str, Any]:
    """The values of --cfg-options, as Python's literals or else as text."""
    options = dict(text.split('=', maxsplit=1) for text in assignments)
    return {key: _literal(text) for key, text in options.items()}


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
