"""The detections of RetinaNet, FCOS and SSD."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxLinearCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.models.detection.fcos import FCOS
from torchvision.models.detection.retinanet import RetinaNet
from torchvision.models.detection.ssd import SSD

from ...errors import InputError
from ...ops.by_class import read_threshold
from ...stages import DenseSettings, Detections, DistanceCoder, Level, dense_detections
from ..conventions import InferenceMixin, count, greedy, grid_levels
from ..swap import mixin
from .boxes import HOST, anchor_levels, as_dicts, check_coder, check_generator, coder_of

Outputs = dict[str, list[Tensor]]  # each of a head's outputs, as a map for each level


class _DenseMixin(InferenceMixin):
    """Replaces `forward`, because `postprocess_detections` is not told the maps' sizes."""

    host, stage, bypasses = HOST, 'detections', ('postprocess_detections',)
    first_label: ClassVar[int] = 0

    def forward(self: Any, images: list[Tensor], targets: Any = None) -> Any:
        settings = self.inference_settings(chain(self.parameters(), images))
        if settings is None:
            return super().forward(images, targets)  # type: ignore[misc]
        batch, _ = self.transform(images, targets)
        features = self.backbone(batch.tensors)
        maps = [features] if isinstance(features, Tensor) else list(features.values())
        levels = self.levels(batch, maps)
        outputs = {name: _as_maps(rows, maps, levels) for name, rows in self.head(maps).items()}
        channels = outputs['cls_logits'][0].shape[1] // len(levels[0].templates)
        settings = replace(settings, levels=levels, channels=channels)
        found = self.detect(outputs, batch.image_sizes, settings)
        results = as_dicts(found, batch.tensors.dtype, self.first_label)
        sizes = [tuple(image.shape[-2:]) for image in images]
        return self.transform.postprocess(results, batch.image_sizes, sizes)

    def levels(self: Any, batch: Any, maps: list[Tensor]) -> tuple[Level, ...]:
        return anchor_levels(self.anchor_generator, batch, maps)

    def detect(self, outputs: Outputs, sizes: Any, settings: DenseSettings) -> Detections:
        return dense_detections(outputs['cls_logits'], outputs['bbox_regression'], sizes, settings)


@mixin('torchvision.retinanet')
class RetinaNetMixin(_DenseMixin):
    replaces = RetinaNet

    def stage_settings(self: Any, cfg: None) -> DenseSettings:
        return _settings(self, AnchorGenerator, coder=coder_of(self.box_coder))


@mixin('torchvision.fcos')
class FCOSMixin(_DenseMixin):
    replaces = FCOS

    def stage_settings(self: Any, cfg: None) -> DenseSettings:
        check_coder(self.box_coder, BoxLinearCoder)
        return _settings(self, AnchorGenerator, coder=DistanceCoder(), activation='none')

    def detect(self: Any, outputs: Outputs, sizes: Any, settings: DenseSettings) -> Detections:
        # The threshold and the top-k see this mean. A stage's factors would only follow them.
        pairs = zip(outputs['cls_logits'], outputs['bbox_ctrness'], strict=True)
        scores = [a.float().sigmoid().mul_(b.float().sigmoid()).sqrt_() for a, b in pairs]
        points, distances = [], []
        for level, codes in zip(settings.levels, outputs['bbox_regression'], strict=True):
            low, high = level.templates.chunk(2, dim=1)
            points.append(Level((low + high) / 2, level.stride))
            unit = (high - low).repeat(1, 2).view(4, 1, 1).to(codes.device)
            distances.append(codes * unit if self.box_coder.normalize_by_size else codes)
        return dense_detections(scores, distances, sizes, replace(settings, levels=tuple(points)))


@mixin('torchvision.ssd')
class SSDMixin(_DenseMixin):
    replaces, first_label = SSD, 1

    def stage_settings(self: Any, cfg: None) -> DenseSettings:
        options = dict(activation='softmax', background_first=True, top_k_per='class')
        return _settings(self, DefaultBoxGenerator, coder=coder_of(self.box_coder), **options)

    def levels(self: Any, batch: Any, maps: list[Tensor]) -> tuple[Level, ...]:
        """Default boxes are shares of the batch's size, around the cells' centres."""
        generator, (height, width) = self.anchor_generator, batch.tensors.shape[-2:]
        halves = torch.tensor([-width, -height, width, height], device='cpu') / 2
        shares = [pairs.clamp(0, 1) if generator.clip else pairs for pairs in generator._wh_pairs]
        strides = generator.steps or [(width / own.shape[3], height / own.shape[2]) for own in maps]
        return grid_levels(generator, [own.repeat(1, 2) * halves for own in shares], strides, 0.5)


def _settings(detector: Any, generator: type, **options: Any) -> DenseSettings:
    """The levels and the channels depend on the batch and the head."""
    check_generator(detector.anchor_generator, generator)
    return DenseSettings(
        (),
        0,
        greedy('nms_thresh', detector.nms_thresh),
        score_threshold=read_threshold('score_thresh', detector.score_thresh),
        candidates=count('topk_candidates', detector.topk_candidates),
        limit=count('detections_per_img', detector.detections_per_img),
        **options,
    )


def _as_maps(rows: Tensor, maps: Sequence[Tensor], levels: Sequence[Level]) -> list[Tensor]:
    """Returns views of a head's (B, anchors, D) rows as each level's (B, A * D, H, W) map."""
    pairs = zip(maps, levels, strict=False)
    shapes = [(*own.shape[2:], len(level.templates)) for own, level in pairs]
    anchors = [height * width * per_cell for height, width, per_cell in shapes]
    if sum(anchors) != rows.shape[1]:
        raise InputError(
            f'The head predicts for {rows.shape[1]} anchors, and the generator places '
            f'{sum(anchors)}: match the anchor generator to the head.'
        )
    parts = zip(rows.split(anchors, 1), shapes, strict=True)
    return [part.unflatten(1, shape).flatten(3).permute(0, 3, 1, 2) for part, shape in parts]
