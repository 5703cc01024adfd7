"""A detector as one function of tensors, from resized pictures to padded detections.

It calls the model's layers, and each head's `padded`. Its shape letters are those of `stages`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from mmdet.models import CascadeRoIHead, DetectionTransformer, Mask2Former, SOLOv2, TwoStageDetector
from torch import Tensor, nn
from torch.nn.functional import pad

from ..errors import InputError
from ..hosts.mmdet.layers import LAYERS
from ..stages import DeltaCoder, Detections
from .coverage import check_detector, check_mask_decoder, check_roi_head, stage_settings
from .final_scores import PaddedFinalScores

Maps = Sequence[Tensor]


class Graph(nn.Module):
    """An accelerated model as export traces it. Raises InputError for one that is not covered."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        check_detector(model)
        self.model = model
        self.heads = next(heads for kind, heads in _HEADS if isinstance(model, kind))(model)
        self.final_scores = PaddedFinalScores(model, self.heads.settings.limit)
        if isinstance(self.heads, MaskQueries) and self.final_scores.acts:
            raise InputError(
                "Mask2Former's scores are finished with its masks, outside the graph, so a file "
                'cannot hold a rescorer or final_score_thr. Leave them out.'
            )

    def forward(
        self, images: Tensor, sizes: Tensor, scales: Tensor, original_sizes: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Returns padded boxes, scores and labels, their counts, and perhaps masks.

        Args:
            images: (B, H, W, channels) in BGR or grey, each at the top left of its plane.
            sizes: (B, 2) the height and width of each.
            scales: (B, 2) the (x, y) factors by which each was resized.
            original_sizes: (B, 2) for a rescorer, where `sizes` include the pipeline's padding.
        """
        rows, columns = (torch.arange(images.shape[1 + i]) >= sizes[:, i, None] for i in (0, 1))
        padding = rows[:, :, None] | columns[:, None]
        maps = self.model.extract_feat(_normalised(images, padding, self.model.data_preprocessor))
        found, *masks = self.heads.detect(maps, sizes, scales, padding)
        if self.final_scores.network is not None:
            if original_sizes is None:
                original_sizes = (sizes / scales.flip(1)).round()
            found = self.final_scores.rescored(found, original_sizes.flip(1))
        return self.final_scores.kept(found, *masks)

    def takes_precision(self, scopes: Iterable[str]) -> bool:
        """Tells whether an op within these modules runs in bf16 or int8, as it would in place."""
        takes: bool | None = False
        for scope in [own for own in scopes if own.startswith('model.')][-1:]:
            names = scope.split('.')[1:]
            for depth in range(len(names)):
                path = '.'.join(names[: depth + 1])
                own = LAYERS.takes_precision(path, self.model.get_submodule(path))
                takes = takes if own is None else own
        return bool(takes)


def _normalised(images: Tensor, padding: Tensor, preprocessor: Any) -> Tensor:
    planes = images.permute(0, 3, 1, 2).contiguous()
    if preprocessor._channel_conversion:
        planes = torch.cat(planes.split(1, 1)[::-1], 1)
    planes = planes.to(torch.float32, copy=True)
    if preprocessor._enable_normalize:
        planes = planes.sub_(preprocessor.mean).div_(preprocessor.std)
    return planes.masked_fill_(padding[:, None], float(preprocessor.pad_value))


class OneStage:
    """One head finds the detections, and perhaps a small map of the whole picture for each mask."""

    proposals, name = None, 'bbox_head'

    def __init__(self, model: Any) -> None:
        self.model, self.head = model, getattr(model, self.name)
        self.settings = stage_settings(self.head, self.head.test_cfg)
        self.classes, self.masks = self.head.num_classes, getattr(self.settings, 'masks', None)

    def outputs(self, maps: Maps, padding: Tensor) -> Any:
        return self.head(maps)

    def detect(self, maps: Maps, sizes: Tensor, scales: Tensor, padding: Tensor) -> tuple:
        found = self.head.padded(self.outputs(maps, padding), sizes, self.settings, scales)
        found, *masks = found if self.masks else [found]
        found = _padded_to(found, self.settings.limit)
        rows = found.scores.shape[1]
        return found, *(pad(own, (0, 0, 0, 0, 0, rows - own.shape[1])) for own in masks)


class Queries(OneStage):
    """The DETR family. It runs only inside `traceable`, which takes the (B, H, W) padding."""

    def outputs(self, maps: Maps, padding: Tensor) -> Any:
        return self.head(**self.model.forward_transformer(maps, padding))


class SOLO(OneStage):
    name = 'mask_head'


class MaskQueries(OneStage):
    name = 'panoptic_fusion_head'

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        check_mask_decoder(model)
        self.classes = self.head.num_things_classes

    def outputs(self, maps: Maps, padding: Tensor) -> Any:
        return self.model.panoptic_head.last_outputs(maps, None)


class TwoStages:
    """A standard RoI head is a cascade of one stage."""

    def __init__(self, model: Any) -> None:
        self.rpn, self.roi_head = model.rpn_head, model.roi_head
        self.proposals = stage_settings(self.rpn, self.rpn.test_cfg)
        check_roi_head(self.roi_head)
        cfg = self.roi_head.test_cfg
        self.box_heads = self._each_stage('bbox_head')
        *self.refining, self.settings = (stage_settings(head, cfg) for head in self.box_heads)
        self.classes = self.box_heads[-1].num_classes
        mask_heads = self._each_stage('mask_head') if self.roi_head.with_mask else []
        self.masks = [None, *(stage_settings(head, cfg) for head in mask_heads)][-1]

    def _each_stage(self, name: str) -> list[Any]:
        part = getattr(self.roi_head, name)
        return list(part) if isinstance(self.roi_head, CascadeRoIHead) else [part]

    def _run_roi_head(self, method: str, stage: int, maps: Maps, boxes: Tensor) -> dict[str, Any]:
        """The RoI head's pooling and layers on (B, R, 4) boxes. Results are (B, R, ...)."""
        numbers = torch.arange(boxes.shape[0]).to(boxes)[:, None, None]
        rois = torch.cat([numbers.expand_as(boxes[:, :, :1]), boxes], 2).flatten(0, 1)
        first = [stage] if isinstance(self.roi_head, CascadeRoIHead) else []
        results = getattr(self.roi_head, method)(*first, maps, rois)
        return {
            name: rows if rows is None else rows.unflatten(0, boxes.shape[:2])
            for name, rows in results.items()
            if not name.endswith('_feats')
        }

    def detect(self, maps: Maps, sizes: Tensor, scales: Tensor, padding: Tensor) -> tuple:
        proposals = self.rpn.padded(self.rpn(maps), sizes, self.proposals)
        rois, _, _, counts = _padded_to(proposals, self.proposals.limit)
        logits = []
        for stage, head in enumerate(self.box_heads):
            results = self._run_roi_head('_bbox_forward', stage, maps, rois)
            logits.append(results['cls_score'])
            if stage < len(self.refining):
                scores = logits[-1]
                if head.custom_activation:
                    scores = head.loss_cls.get_activation(scores.flatten(0, 1))
                    scores = scores.unflatten(0, rois.shape[:2])
                labels = scores[:, :, :-1].argmax(2)
                deltas = _of_class(results['bbox_pred'].unflatten(2, (-1, 4)), labels)
                rois = _refined(rois, deltas, sizes, self.refining[stage].coder)
        outputs = rois, sum(logits[1:], logits[0]) / len(logits), results['bbox_pred']
        # Masks are pooled from the resized image, so their boxes are scaled afterwards.
        found = head.padded(outputs, sizes, self.settings, None if self.masks else scales, counts)
        found = _padded_to(found, self.settings.limit)
        if self.masks is None:
            return (found,)
        masks = self._masks(maps, found)
        return found._replace(boxes=found.boxes / scales.repeat(1, 2)[:, None]), masks

    def _masks(self, maps: Maps, found: Detections) -> Tensor:
        """(B, K, h, w) probabilities, each of its box's class."""
        stages = []
        for stage in range(len(self.box_heads)):
            logits = self._run_roi_head('_mask_forward', stage, maps, found.boxes)['mask_preds']
            own = _of_class(logits.flatten(3), found.labels.clamp(min=0))
            stages.append(own.unflatten(2, logits.shape[3:]).sigmoid())
        return sum(stages[1:], stages[0]) / len(stages)


_HEADS: list[tuple[type, Any]] = [
    (TwoStageDetector, TwoStages),
    (DetectionTransformer, Queries),
    (SOLOv2, SOLO),
    (Mask2Former, MaskQueries),
    (nn.Module, OneStage),
]


def _padded_to(found: Any, limit: int | None) -> Detections:
    """Pads to `limit` rows. A number that varied with the image would slow tracing and loading."""
    boxes, scores, labels, counts = found
    if not limit:
        return Detections(*found)
    more = limit - scores.shape[1]
    return Detections(
        pad(boxes, (0, 0, 0, more)),
        pad(scores, (0, more)),
        pad(labels, (0, more), value=-1),
        counts,
    )


def _of_class(values: Tensor, labels: Tensor) -> Tensor:
    """(B, R, D) from (B, R, C, D), or from (B, R, 1, D) for all classes."""
    if values.shape[2] == 1:
        return values[:, :, 0]
    return values.gather(2, labels[:, :, None, None].expand(-1, -1, 1, values.shape[3]))[:, :, 0]


def _refined(rois: Tensor, deltas: Tensor, sizes: Tensor, coder: DeltaCoder) -> Tensor:
    boxes = coder.decode(rois.flatten(0, 1), deltas.flatten(0, 1), None, None).reshape_as(rois)
    return boxes.clamp(min=0).minimum(sizes.flip(1).repeat(1, 2)[:, None]) if coder.clip else boxes
