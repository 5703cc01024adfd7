"""Images' metadata as the stages take it, and their results as MMDetection's."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.structures import InstanceData
from torch import Tensor

from ...errors import InputError
from ...stages import Detections, per_image

Metas = Sequence[Mapping[str, Any]]


def scales_of(metas: Metas, rescale: bool) -> list[Any] | None:
    if not rescale:
        return None
    if any(meta.get('scale_factor') is None for meta in metas):
        raise InputError("rescale=True needs each image's scale_factor: add it to the meta_keys.")
    return [meta['scale_factor'] for meta in metas]


def described(maps: Any, metas: Metas) -> Sequence[Tensor]:
    """The maps of the images that have metadata. Stock lets a batch have more."""
    if maps is not None and len(maps) and maps[0].shape[0] > len(metas):
        return [level[: len(metas)] for level in maps]
    return maps


def as_instances(found: Detections) -> list[InstanceData]:
    images = per_image(found.counts, *found[:3])
    return [instances(bboxes=rows[0], scores=rows[1], labels=rows[2]) for rows in images]


def instances(**fields: Any) -> InstanceData:
    """`InstanceData(**fields)` without its slow checks: the fields must be of one length."""
    result = InstanceData.__new__(InstanceData)
    result.__dict__.update(_metainfo_fields=set(), _data_fields=set(fields), **fields)
    return result
