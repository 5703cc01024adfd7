"""The stages of Faster, Mask and Keypoint R-CNN."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from ...errors import Unsupported
from ...ops.arguments import check_threshold
from ...ops.by_class import read_threshold
from ...stages import (
    BoxSettings,
    PoolingSettings,
    ProposalSettings,
    SoftMaskSettings,
    at_least,
    final_boxes,
    per_image,
    pool,
    propose,
    soft_masks,
)
from ..conventions import (
    InferenceMixin,
    PoolingMixin,
    ProposalsMixin,
    count,
    finest_scale,
    greedy,
    numbered_rois,
    proposal_method,
)
from ..rle import wants_rle
from ..stage import check_stock_methods
from ..swap import mixin
from .boxes import HOST, anchor_levels, as_dicts, check_generator, coder_of

Sizes = list[tuple[int, int]]


@mixin('torchvision.rpn')
class RPNMixin(ProposalsMixin):
    host, replaces = HOST, RegionProposalNetwork
    bypasses = 'filter_proposals', '_get_top_n_idx'

    def stage_settings(self: Any, cfg: None) -> ProposalSettings:
        """The levels depend on the batch."""
        check_generator(self.anchor_generator)
        return ProposalSettings(
            (),
            coder_of(self.box_coder),
            candidates=count('pre_nms_top_n', self.pre_nms_top_n()),
            limit=count('post_nms_top_n', self.post_nms_top_n()),
            iou_threshold=proposal_method(self).iou_threshold,
            min_size=at_least(check_threshold('min_size', self.min_size)),
        )

    def forward(
        self: Any, images: Any, features: dict[str, Tensor], targets: Any = None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        settings = self.inference_settings()
        if settings is None:
            return super().forward(images, features, targets)  # type: ignore[misc]
        maps = list(features.values())
        logits, deltas = ([level.detach() for level in part] for part in self.head(maps))
        levels = anchor_levels(self.anchor_generator, images, maps, proposal_method(self))
        found = propose(logits, deltas, images.image_sizes, replace(settings, levels=levels))
        # No box suppresses a better one, so the threshold may as well follow NMS.
        counts = (found.scores >= self.score_thresh).sum(1).minimum(found.counts)
        return [boxes for (boxes,) in per_image(counts, found.boxes.to(images.tensors.dtype))], {}


@mixin('torchvision.pooler')
class PoolerMixin(PoolingMixin):
    host, replaces = HOST, MultiScaleRoIAlign

    def stage_settings(self: Any, cfg: None) -> PoolingSettings:
        """It has no strides before its first batch."""
        settings = PoolingSettings((), tuple(self.output_size), self.sampling_ratio, aligned=False)
        mapper = self.map_levels
        if self.scales is None or mapper is None:
            return settings
        check_stock_methods(mapper, LevelMapper, ('__call__',))
        # MobileNet's two maps have one stride, and all RoIs take the first.
        levels = 1 if len(self.scales) == 1 else mapper.k_max - mapper.k_min + 1
        if not 0 < levels <= len(self.scales):
            raise Unsupported('its maps do not form a pyramid, as our op needs.')
        return replace(
            settings,
            strides=tuple(1 / scale for scale in self.scales[:levels]),
            finest_scale=finest_scale(mapper.s0, mapper.lvl0, mapper.k_min),
        )

    def forward(
        self: Any, x: dict[str, Tensor], boxes: list[Tensor], image_shapes: Sizes
    ) -> Tensor:
        stock = super().forward  # type: ignore[misc]
        maps = [level for name, level in x.items() if name in self.featmap_names]
        settings = self.pooling_settings(maps)
        if settings is not None and not settings.strides:
            stock(x, [own[:0] for own in boxes], image_shapes)  # which infers them
            settings = self.pooling_settings(maps)
        if settings is None:
            return stock(x, boxes, image_shapes)
        return pool(maps[: len(settings.strides)], numbered_rois(boxes), settings)


@mixin('torchvision.roi_heads')
class RoIHeadsMixin(InferenceMixin):
    host, replaces, stage, method = HOST, RoIHeads, 'final boxes', 'postprocess_detections'

    def stage_settings(self: Any, cfg: None) -> BoxSettings:
        return BoxSettings(
            greedy('nms_thresh', self.nms_thresh),
            coder_of(self.box_coder),
            score_threshold=read_threshold('score_thresh', self.score_thresh),
            limit=count('detections_per_img', self.detections_per_img),
            min_size=at_least(1e-2),
            background_first=True,
        )

    def postprocess_detections(
        self,
        class_logits: Tensor,
        box_regression: Tensor,
        proposals: list[Tensor],
        image_shapes: Sizes,
    ) -> tuple[list[Tensor], ...]:
        settings = self.inference_settings()
        if settings is None:
            arguments = class_logits, box_regression, proposals, image_shapes
            return super().postprocess_detections(*arguments)  # type: ignore[misc]
        lengths = list(map(len, proposals))
        outputs = class_logits.split(lengths), box_regression.split(lengths)
        found = final_boxes(proposals, *outputs, image_shapes, settings)
        images = as_dicts(found, proposals[0].dtype, first_label=1)
        return tuple([image[name] for image in images] for name in ('boxes', 'scores', 'labels'))


@mixin('torchvision.masks')
class MasksMixin(InferenceMixin):
    host, replaces, stage, method = HOST, GeneralizedRCNNTransform, 'masks', 'postprocess'

    def stage_settings(self: Any, cfg: None) -> SoftMaskSettings:
        return SoftMaskSettings(padding=1)

    def postprocess(
        self, result: list[dict[str, Tensor]], image_shapes: Sizes, original_image_sizes: Sizes
    ) -> list[dict[str, Tensor]]:
        settings = self.inference_settings(image['masks'] for image in result if 'masks' in image)
        small = [image.pop('masks', None) if settings else None for image in result]
        result = super().postprocess(result, image_shapes, original_image_sizes)  # type: ignore[misc]
        for image, masks, size in zip(result, small, original_image_sizes, strict=False):
            if masks is not None:
                full: Any = soft_masks(masks[:, 0], image['boxes'], size, settings, wants_rle())
                image['masks'] = full if wants_rle() else full[:, None]
        return result
