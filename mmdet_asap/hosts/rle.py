"""Asks a model of any host for its masks as COCO's run-length encoding (RLE), not as pixels."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..layers.packing import has_hooks
from . import HOSTS
from .stage import StageMixin
from .swap import stock_class

_PACKAGES = *HOSTS, 'mmengine', 'torch', 'mmdet_asap'
# These work on the pixels of their parts' masks.
_PIXEL_READERS = {'TwoStagePanopticSegmentor', 'BaseMOTModel', 'PanopticFPN'}

_is_wanted = ContextVar('rle', default=False)


@contextlib.contextmanager
def rle_masks(model: nn.Module) -> Iterator[None]:
    """Makes an accelerated model's masks a list of RLE dicts, for the calls of this thread.

    They stay pixels where stock code makes them, or where code inside the model may read them.
    `as_rle` takes either form.
    """
    token = _is_wanted.set(not _may_read_pixels(model))
    try:
        yield
    finally:
        _is_wanted.reset(token)


def wants_rle() -> bool:
    return _is_wanted.get()


def as_rle(masks: Tensor | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns one image's masks as RLE dicts. Probabilities above 0.5 count as set."""
    if isinstance(masks, list):
        return masks
    from pycocotools.mask import encode

    planes = (mask.reshape(masks.shape[-2:]) > 0.5 for mask in masks)
    return [encode(np.asfortranarray(plane.cpu().numpy(), np.uint8)) for plane in planes]


def _may_read_pixels(model: nn.Module) -> bool:
    """Tells whether masks pass through a user's class, a hook or a class that needs pixels."""
    for path, maker in model.named_modules():
        if not (isinstance(maker, StageMixin) and maker.stage.endswith('masks')):
            continue
        names = path.split('.')
        for depth in range(len(names) + 1):
            part = model.get_submodule('.'.join(names[:depth]))
            kind = stock_class(part)
            if has_hooks(part) or kind.__module__.partition('.')[0] not in _PACKAGES:
                return True
            if any(base.__name__ in _PIXEL_READERS for base in kind.__mro__):
                return True
    return False
