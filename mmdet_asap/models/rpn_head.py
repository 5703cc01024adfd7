"""An RPN head whose proposal stage is one compiled call."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.models.task_modules import AnchorGenerator
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from ..errors import InputError
from ..ops import rpn_proposals
from ..ops.runtime import build
from .any_coder import objectness, proposals_by_coder
from .boxes import is_plain, scale_factor
from .nms import build_nms
from .results import instances

_MAX_PLANS = 16


class Plan:
    """An NMS config, worked out for one anchor generator."""

    def __init__(self, nms_cfg: dict[str, Any], generator: Any) -> None:
        nms = build_nms(nms_cfg)
        levels = list(zip(generator.base_anchors, generator.strides, strict=True))
        self.cfg = dict(dict.items(nms_cfg))
        self.generator = generator
        self.iou_threshold = nms.iou_threshold
        self.tables = [nms.table(*level) for level in levels]
        prefilters = [nms.prefilter(*level) for level in levels]
        self.prefilters = prefilters if any(prefilters) else None

    def filtered(self, logits: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.prefilters is None or len(logits) != len(self.prefilters):  # the op names a misfit
            return logits
        pairs = zip(self.prefilters, logits, strict=True)
        return [maps if keep is None else keep(maps) for keep, maps in pairs]


def check_rpn_head(head: Any) -> None:
    """Raises InputError if `FastProposals` cannot stand in for this head's post-processing."""
    generator = type(head.prior_generator)
    for method in ('grid_priors', 'single_level_grid_priors'):
        if getattr(generator, method, None) is not getattr(AnchorGenerator, method):
            raise InputError(
                f'{generator.__name__} places anchors its own way, which is not supported: use '
                'AnchorGenerator, or the stock RPNHead.'
            )
    if head.bbox_coder.encode_size != 4:
        raise InputError(
            f'{type(head.bbox_coder).__name__} does not code upright boxes: use the stock RPNHead.'
        )
    if head.test_cfg is not None:
        Plan(_nms_of(head.test_cfg), head.prior_generator)


def _nms_of(cfg: Any) -> dict[str, Any]:
    try:  # Here and below: ConfigDict's own look-ups are several times slower than dict's.
        nms_cfg = dict.get(cfg, 'nms')
    except TypeError:  # a Config is no dict
        nms_cfg = getattr(cfg, 'nms', None)
    if not isinstance(nms_cfg, dict):
        raise InputError("The proposal config has no `nms`: add nms=dict(type='ASAPNMS').")
    return nms_cfg


class FastProposals:
    """The `predict_by_feat` of `ASAPRPNHead`, for any head that is laid out as RPNHead is."""

    test_cfg: Any
    prior_generator: Any
    bbox_coder: Any
    use_sigmoid_cls: bool
    _plans: tuple[Plan, ...] = ()

    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        score_factors: Sequence[Tensor] | None = None,
        batch_img_metas: Sequence[dict[str, Any]] = (),
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """Each image's proposals. As in RPNHead, `score_factors` and `with_nms` have no effect."""
        cfg = self.test_cfg if cfg is None else cfg
        plan, coder = self._plan(cfg), self.bbox_coder
        if not isinstance(cfg, dict):
            cfg = dict(cfg)
        limit = dict.get(cfg, 'max_per_img')
        settings = {
            'nms_pre': dict.get(cfg, 'nms_pre', -1),
            'max_per_img': limit or -1,
            'iou_threshold': plan.iou_threshold,
            'min_bbox_size': dict.get(cfg, 'min_bbox_size', -1),
            'scale_factors': list(map(scale_factor, batch_img_metas)) if rescale else None,
        }
        if len(cls_scores) and cls_scores[0].shape[0] > len(batch_img_metas):  # stock allows it
            cls_scores = [maps[: len(batch_img_metas)] for maps in cls_scores]
            bbox_preds = [maps[: len(batch_img_metas)] for maps in bbox_preds]
        shapes = [meta['img_shape'] for meta in batch_img_metas]

        if self.use_sigmoid_cls and is_plain(coder):
            boxes, scores, _, counts = rpn_proposals(
                plan.filtered(cls_scores),
                bbox_preds,
                plan.tables,
                shapes if coder.clip_border else None,
                means=coder.means,
                stds=coder.stds,
                **settings,
            )
            rows = scores.shape[1]
            kept = [
                (boxes[i], scores[i]) if count == rows else (boxes[i, :count], scores[i, :count])
                for i, count in enumerate(counts.tolist())
            ]
        else:
            logits = cls_scores if self.use_sigmoid_cls else [objectness(s) for s in cls_scores]
            kept = proposals_by_coder(
                plan.filtered(logits), bbox_preds, plan.tables, shapes, coder, **settings
            )
        if limit == 0:
            kept = [(boxes[:0], scores[:0]) for boxes, scores in kept]
        return [
            instances(
                bboxes=boxes, scores=scores, labels=torch.zeros_like(scores, dtype=torch.long)
            )
            for boxes, scores in kept
        ]

    def _plan(self, cfg: Any) -> Plan:
        nms_cfg, generator = _nms_of(cfg), self.prior_generator
        for plan in self._plans:
            if plan.generator is generator and dict.__eq__(plan.cfg, nms_cfg):
                return plan
        plan = Plan(nms_cfg, generator)
        self._plans = (plan, *self._plans[: _MAX_PLANS - 1])
        return plan


@MODELS.register_module()
class ASAPRPNHead(FastProposals, RPNHead):
    """RPNHead, with its arguments and weights. The config's `nms.type` chooses the method."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        build.load()  # a failure should come now, and not at the first validation
        check_rpn_head(self)
        kind = type(self)
        if kind.predict_by_feat is FastProposals.predict_by_feat:
            for name in ('_predict_by_feat_single', '_bbox_post_process'):
                if getattr(kind, name) is not getattr(RPNHead, name):
                    raise InputError(
                        f'{kind.__name__} overrides {name}, which ASAPRPNHead never calls: '
                        'override predict_by_feat, or inherit from RPNHead.'
                    )
