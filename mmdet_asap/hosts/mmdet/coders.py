"""A box coder as the stages'."""

from functools import partial
from typing import Any

from mmdet.models.task_modules import DeltaXYWHBBoxCoder, DistancePointBBoxCoder
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor

from ...errors import InputError
from ...stages import Coder, DeltaCoder, DistanceCoder, HostCoder
from .mixin import check_stock_methods


def coder_of(coder: Any, *, box_objects: bool = False) -> Coder:
    """With `box_objects`, the caller wraps the results of a coder that has `use_box_type`."""
    if coder.encode_size != 4 or (getattr(coder, 'use_box_type', False) and not box_objects):
        raise InputError(f'{type(coder).__name__} does not decode to plain upright boxes')
    if _decodes_as(coder, DeltaXYWHBBoxCoder) and not coder.add_ctr_clamp:
        return DeltaCoder(coder.means, coder.stds, coder.clip_border)
    if _decodes_as(coder, DistancePointBBoxCoder):
        return DistanceCoder(coder.clip_border is not False)
    return HostCoder(partial(_decode, coder))


def _decodes_as(coder: Any, stock: type) -> bool:
    if type(coder) is not stock:
        return False
    try:
        check_stock_methods(coder, stock, ('decode',))
    except InputError:
        return False
    return True


def _decode(coder: Any, priors: Tensor, codes: Tensor, image_size: Any) -> Tensor:
    return get_box_tensor(coder.decode(priors, codes, max_shape=image_size))
