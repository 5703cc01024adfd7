"""Generated scenes and the small detectors trained on them. The demo's configs call these."""

import os
from pathlib import Path

from mmdet_asap.demo.dataset import ensure_scenes
from mmdet_asap.errors import InputError
from mmdet_asap.files import cache_folder

__all__ = ['checkpoint', 'data_root']

_MODELS = ('faster_rcnn', 'cascade_rcnn', 'retinanet')


def data_root() -> str:
    """Returns the folder of the scenes, laid out as COCO is. The first call draws them."""
    return f'{ensure_scenes(cache_folder())}{os.sep}'


def checkpoint(model: str) -> str:
    """Returns the path of the shipped weights of 'faster_rcnn', 'cascade_rcnn' or 'retinanet'."""
    if model not in _MODELS:
        raise InputError(f'The demo has no model {model!r}. Choose from {", ".join(_MODELS)}.')
    return str(Path(__file__).parent / 'weights' / f'{model}.pth')
