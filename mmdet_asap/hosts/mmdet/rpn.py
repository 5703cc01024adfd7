"""RPNHead's proposals, and the NMS methods that a proposal config can name."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS
from mmdet.structures.bbox import HorizontalBoxes
from mmengine import Config, ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.jit import is_tracing

from ...errors import InputError, Unsupported
from ...ops import Proposals
from ...ops.arguments import as_limit, check_threshold
from ...ops.nms_config import either_threshold
from ...stages import (
    ASAPNMS,
    MaxPoolNMS,
    ProposalNMS,
    ProposalSettings,
    per_image,
    propose,
    read_rule,
)
from ..stage import warn_of_stock
from ..swap import mixin
from .settings import (
    HOST,
    Metas,
    MMDetMixin,
    anchor_levels,
    coder_of,
    described,
    in_legacy_export,
    instances,
    options_of,
    scales_of,
)

_USUAL_IOU = 0.7  # for a method that had none

MODELS.register_module(module=ASAPNMS)
MODELS.register_module(module=MaxPoolNMS)


@mixin('mmdet.rpn')
class RPNMixin(MMDetMixin):
    replaces, stage = RPNHead, 'proposals'
    bypasses = '_predict_by_feat_single', '_bbox_post_process'
    test_cfg: Any
    bbox_coder: Any

    def stage_settings(self: Any, cfg: Any) -> ProposalSettings:
        options = {} if cfg is None else options_of(cfg)
        nms_cfg = options.get('nms')
        if not isinstance(nms_cfg, dict):
            raise InputError("The proposal config has no `nms`: add nms=dict(type='ASAPNMS').")
        method = partial(build_method, nms_cfg)
        levels, iou_threshold = anchor_levels(self.prior_generator, options_of(nms_cfg), method)
        candidates = as_limit('nms_pre', options.get('nms_pre'))
        limit = as_limit('max_per_img', options.get('max_per_img'))
        return ProposalSettings(
            levels,
            coder_of(self.bbox_coder, box_objects=True),
            candidates=candidates if candidates > 0 else None,
            limit=limit if limit >= 0 else None,
            iou_threshold=iou_threshold,
            min_size=check_threshold('min_bbox_size', options.get('min_bbox_size', -1)),
            softmax=not self.use_sigmoid_cls,
        )

    def settings_or_warning(self, cfg: Any) -> Any:
        if is_tracing() and self.needs_ours(cfg):  # the fused op can be traced
            return self.required_settings(cfg)
        return super().settings_or_warning(cfg)

    def required_settings(self, cfg: Any) -> ProposalSettings:
        """Returns the settings where the stock code cannot stand in."""
        try:
            return self.check_module(self, cfg)
        except Unsupported as error:
            raise InputError(str(error)) from None

    def needs_ours(self, cfg: Any) -> bool:
        return cfg is None or needs_our_stage(cfg.get('nms')) or super().needs_ours(cfg)

    def padded(
        self, outputs: Sequence[Any], sizes: Any, settings: ProposalSettings, scales: Any = None
    ) -> Proposals:
        """Turns what `forward` returns into padded proposals. The exporter calls this too."""
        return propose(outputs[0], outputs[1], sizes, settings, scales)

    def predict_by_feat(
        self,
        cls_scores: Sequence[Tensor],
        bbox_preds: Sequence[Tensor],
        score_factors: Sequence[Tensor] | None = None,
        batch_img_metas: Metas = (),
        cfg: Any = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """Returns each image's proposals. Stock too ignores `score_factors` and `with_nms`."""
        cfg, metas = self.test_cfg if cfg is None else cfg, batch_img_metas
        if in_legacy_export():
            cfg, settings = _for_stock(cfg), None
        else:
            settings = self.settings_or_warning(cfg)
        if settings is None:
            arguments = cls_scores, bbox_preds, score_factors, metas, cfg, rescale, with_nms
            return super().predict_by_feat(*arguments)  # type: ignore[misc]
        maps = described(cls_scores, metas), described(bbox_preds, metas)
        sizes = [meta['img_shape'] for meta in metas]
        found = self.padded(maps, sizes, settings, scales_of(metas, rescale))
        as_objects = getattr(self.bbox_coder, 'use_box_type', False)
        rows = found.boxes, found.scores, torch.zeros_like(found.anchor_ids)
        return [
            instances(
                bboxes=HorizontalBoxes(boxes, clone=False) if as_objects else boxes,
                scores=scores,
                labels=labels,
            )
            for boxes, scores, labels in per_image(found.counts, *rows)
        ]


def _for_stock(cfg: Any) -> Any:
    if not needs_our_stage(cfg.get('nms')):
        return cfg
    warn_of_stock(Unsupported("This exporter gets greedy NMS for the config's method."), HOST)
    return ConfigDict(cfg, nms=greedy_config(cfg['nms']))


def needs_our_stage(nms_cfg: Any) -> bool:
    """Tells whether this `nms` is one that the stock code could not run either."""
    return hasattr(nms_cfg, 'keys') and ('gamma' in nms_cfg or _method_of(nms_cfg) is not None)


def greedy_config(nms_cfg: Any) -> dict[str, Any]:
    """Returns greedy NMS in place of `nms_cfg`, at the same IoU threshold."""
    threshold = either_threshold(nms_cfg.get('iou_threshold'), nms_cfg.get('iou_thr'))
    return dict(type='nms', iou_threshold=_USUAL_IOU if threshold is None else threshold)


def build_method(nms_cfg: Mapping[str, Any]) -> ProposalNMS:
    """Builds the method that a proposal config's `nms` names, or raises InputError."""
    options = dict(nms_cfg)
    kind = options.pop('type', 'nms')
    if getattr(kind, '__name__', kind) == 'nms':
        return _greedy(nms_cfg)
    method = _method_of(nms_cfg)
    if method is None:
        raise InputError(
            f"NMS type {kind!r} is not supported for proposals: use 'ASAPNMS', 'MaxPoolNMS' or "
            "'nms', or the stock RPNHead."
        )
    options.pop('split_thr', None)  # it only chooses between mmcv's two code paths
    try:
        inspect.signature(method).bind(**options)
    except TypeError as error:
        raise InputError(
            f'{method.__name__} {error}: correct its config, with _delete_=True to drop inherited '
            'options.'
        ) from None
    return method(**options)


def _method_of(nms_cfg: Mapping[str, Any]) -> type[ProposalNMS] | None:
    kind = nms_cfg.get('type', 'nms')
    found = MODELS.get(kind) if isinstance(kind, str) else kind
    return found if isinstance(found, type) and issubclass(found, ProposalNMS) else None


def _greedy(nms_cfg: Mapping[str, Any]) -> ProposalNMS:
    if 'gamma' in nms_cfg:
        raise InputError(
            "NMS type 'nms' has no gamma, which is probably inherited: keep type='ASAPNMS' and set "
            'gamma=0, or add _delete_=True.'
        )
    rule = read_rule(nms_cfg)
    if rule.class_ious or rule.is_for_tiles:
        raise InputError(
            'Proposals take one iou_threshold, and neither overlap nor merge: correct their nms.'
        )
    for option in ('class_agnostic', 'offset', 'score_threshold', 'max_num'):
        if (nms_cfg.get(option) or 0) > 0:
            raise InputError(
                f'nms.{option} is not supported for proposals: remove it, or use the stock RPNHead.'
            )
    return ProposalNMS(rule.iou_threshold)


def set_gamma(model: nn.Module, gamma: float) -> list[str]:
    """Turns test-time proposals to ASAP-NMS, and returns the paths of the heads changed."""
    paths = []
    for path, head in model.named_modules():
        if isinstance(head, RPNMixin) and head.test_cfg is not None:
            old = head.test_cfg
            new = _edited(old, nms=asap_config(old['nms'], gamma))
            head.required_settings(new)
            _replace_config(model, old, new)
            paths.append(path)
    return paths


def asap_config(nms_cfg: Any, gamma: float) -> ConfigDict:
    """Returns ASAP-NMS in place of `nms_cfg`, at the same IoU threshold."""
    placement = {key: nms_cfg[key] for key in ('strided_above',) if key in nms_cfg}
    return ConfigDict(greedy_config(nms_cfg), type='ASAPNMS', gamma=gamma, **placement)


def _replace_config(model: nn.Module, old: Any, new: Any) -> None:
    """Other models built from the same Config share these dicts, so none is changed in place."""
    for module in model.modules():
        cfg = getattr(module, 'test_cfg', None)
        if cfg is old:
            module.test_cfg = new
        elif isinstance(cfg, dict | Config) and cfg.get('rpn') is old:
            module.test_cfg = _edited(cfg, rpn=new)


def _edited(cfg: Any, **changes: Any) -> Any:
    edited = copy.copy(cfg)
    for key, value in changes.items():
        edited[key] = value
    return edited
