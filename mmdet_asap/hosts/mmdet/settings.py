"""Translates between MMDetection and the stages: test configs, coders, priors and results."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from mmdet.models.task_modules import (
    AnchorGenerator,
    DeltaXYWHBBoxCoder,
    DistancePointBBoxCoder,
    MlvlPointGenerator,
)
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.jit import is_tracing
from torch.onnx import is_in_onnx_export

from ...errors import InputError, Unsupported
from ...ops import ResizedMasks, Resizing
from ...ops.arguments import check_threshold
from ...stages import (
    Coder,
    DeltaCoder,
    Detections,
    DistanceCoder,
    HostCoder,
    Level,
    ProposalNMS,
    WholeMaskSettings,
    anchor_level,
    per_image,
    point_level,
    read_rule,
    whole_masks,
)
from ..rle import wants_rle
from ..stage import StageMixin, cached, check_stock_methods, has_stock_methods
from .extra_options import needs_our_code

HOST = 'MMDetection'
Metas = Sequence[Mapping[str, Any]]
_GRID = 'grid_priors', 'single_level_grid_priors'


class MMDetMixin(StageMixin):
    host, method = HOST, 'predict_by_feat'

    def needs_ours(self, cfg: Any) -> bool:
        return needs_our_code(cfg)


def in_legacy_export() -> bool:
    """Tells whether torch's tracing exporter, which mmdeploy uses, is at work. It lacks our ops."""
    return is_tracing() and is_in_onnx_export()


def options_of(cfg: Any) -> dict[str, Any]:
    """Returns a test config as a plain dict, whose look-ups are several times faster."""
    if isinstance(cfg, dict):
        return dict(dict.items(cfg))
    if not hasattr(cfg, 'keys'):
        raise Unsupported(f'its test_cfg is a {type(cfg).__name__}: make it a dict.')
    return dict(cfg)


def required(cfg: Any, name: str) -> float:
    """Returns a number of a test config for which stock has no default."""
    return check_threshold(name, options_of(cfg).get(name))


def final_nms(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the `nms` and `class_agnostic` of a stage's settings."""
    if 'nms' not in options:
        raise Unsupported('its test_cfg asks for no NMS, so there is none to speed up.')
    nms_cfg = options['nms']
    is_agnostic = nms_cfg is not None and bool(nms_cfg.get('class_agnostic'))
    return dict(nms=read_rule(nms_cfg), class_agnostic=is_agnostic)


def coder_of(coder: Any, *, box_objects: bool = False) -> Coder:
    """With `box_objects`, the caller wraps the results of a coder that has `use_box_type`."""
    if coder.encode_size != 4 or (getattr(coder, 'use_box_type', False) and not box_objects):
        raise Unsupported(
            f'{type(coder).__name__} does not decode to plain upright boxes, as our stage needs.'
        )
    if _decodes_as(coder, DeltaXYWHBBoxCoder) and not coder.add_ctr_clamp:
        return DeltaCoder(coder.means, coder.stds, coder.clip_border)
    if _decodes_as(coder, DistancePointBBoxCoder):
        return DistanceCoder(coder.clip_border is not False)
    return HostCoder(partial(_decode, coder))


def _decodes_as(coder: Any, stock: type) -> bool:
    return type(coder) is stock and has_stock_methods(coder, stock, ['decode'])


def _decode(coder: Any, priors: Tensor, codes: Tensor, image_size: Any) -> Tensor:
    return get_box_tensor(coder.decode(priors, codes, max_shape=image_size))


def levels_of(generator: Any) -> tuple[Level, ...]:
    if isinstance(generator, AnchorGenerator):
        return anchor_levels(generator, None, ProposalNMS)[0]
    check_stock_methods(generator, MlvlPointGenerator, _GRID)
    strides, offset = generator.strides, generator.offset
    return cached(
        generator, (strides, offset), lambda: tuple(point_level(each, offset) for each in strides)
    )


def anchor_levels(
    generator: Any, options: Any, make_method: Any
) -> tuple[tuple[Level, ...], float]:
    """Returns the levels under the NMS method that these options make, and its IoU threshold."""
    check_stock_methods(generator, AnchorGenerator, _GRID)

    def make() -> tuple[tuple[Level, ...], float]:
        method = make_method()
        if len(generator.base_anchors) != len(generator.strides):
            raise Unsupported('its anchor generator has not one stride for each level.')
        pairs = zip(generator.base_anchors, generator.strides, strict=True)
        return tuple(anchor_level(*pair, method=method) for pair in pairs), method.iou_threshold

    templates = [corners.tolist() for corners in generator.base_anchors]
    return cached(generator, (options, generator.strides, templates), make)


def scales_of(metas: Metas, rescale: bool) -> list[Any] | None:
    if not rescale:
        return None
    if any(meta.get('scale_factor') is None for meta in metas):
        raise InputError("rescale=True needs each image's scale_factor: add it to the meta_keys.")
    return [meta['scale_factor'] for meta in metas]


def described(maps: Any, metas: Metas) -> Sequence[Tensor]:
    """Returns the maps of the images that have metadata. Stock lets a batch have more."""
    if maps is not None and len(maps) and maps[0].shape[0] > len(metas):
        return [level[: len(metas)] for level in maps]
    return maps


def resizing_of(
    maps: Tensor,
    meta: Mapping[str, Any],
    rescale: bool,
    settings: WholeMaskSettings,
    input_size: Sequence[int] | None = None,
) -> Resizing:
    size = tuple(meta['ori_shape'][:2]) if rescale else None
    scale = meta['scale_factor'][:2] if rescale and not settings.crops else (1, 1)
    return settings.resizing(maps.shape[1:], meta['img_shape'], size, scale, input_size)


def finished_masks(
    maps: Tensor,
    meta: Mapping[str, Any],
    rescale: bool,
    settings: WholeMaskSettings,
    input_size: Sequence[int] | None = None,
) -> ResizedMasks:
    """Turns one image's (K, h, w) maps of the whole picture into its masks."""
    resizing = resizing_of(maps, meta, rescale, settings, input_size)
    return whole_masks(maps, resizing, settings, wants_rle())


def as_instances(found: Detections) -> list[InstanceData]:
    images = per_image(found.counts, *found[:3])
    return [instances(bboxes=rows[0], scores=rows[1], labels=rows[2]) for rows in images]


def instances(**fields: Any) -> InstanceData:
    """Makes `InstanceData(**fields)` without its slow checks: the fields must be of one length."""
    result = InstanceData.__new__(InstanceData)
    result.__dict__.update(_metainfo_fields=set(), _data_fields=set(fields), **fields)
    return result
