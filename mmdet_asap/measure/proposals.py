"""A stock RPN head's proposal stage, under any NMS and any limit."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mmdet.models.dense_heads import RPNHead
from mmengine import ConfigDict
from torch import Tensor

from mmdet_asap.errors import InputError, Unsupported
from mmdet_asap.hosts.mmdet.rpn import asap_config, needs_our_stage
from mmdet_asap.hosts.mmdet.table import accelerate_stages, settings_of
from mmdet_asap.measure.configs import kind_of
from mmdet_asap.measure.detectors import ConfigSubject
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.timing import Call
from mmdet_asap.stages import ProposalSettings, proposal_work

Maps = Sequence[Sequence[Tensor]]  # a head's outputs, each with a map for each level


@dataclass(frozen=True)
class Setting:
    method: str  # 'stock', 'exact', 'ASAP' or 'MaxPool'
    kept: int
    gamma: float | None = None
    strided_above: float | None = None
    alpha: float | None = None
    multi_scale: bool = False

    @property
    def label(self) -> str:
        if self.method == 'ASAP':
            return f'ASAP gamma={self.gamma:g}{" strided" if self.strided_above else ""}'
        if self.method == 'MaxPool':
            return f'MaxPool alpha={self.alpha:g}{" multi-scale" if self.multi_scale else ""}'
        return self.method

    def nms(self, iou_threshold: float) -> dict[str, Any]:
        if self.method == 'MaxPool':
            return dict(type='MaxPoolNMS', alpha=self.alpha, multi_scale=self.multi_scale)
        if self.gamma is not None:
            strided = {'strided_above': self.strided_above} if self.strided_above else {}
            return asap_config(dict(iou_threshold=iou_threshold, **strided), self.gamma)
        return dict(type='nms', iou_threshold=iou_threshold)


@dataclass(frozen=True)
class OwnSetting(Setting):
    """The proposal NMS that a config names."""

    section: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def label(self) -> str:
        return f"the config's {kind_of(self.section)}"

    def nms(self, iou_threshold: float) -> dict[str, Any]:
        return dict(self.section)


def with_own_setting(settings: Sequence[Setting], head: Any, iou: float) -> list[Setting]:
    """These settings of one limit, then the accelerated RPN `head`'s if it is none of them."""
    section = dict(head.test_cfg['nms'])
    spelt_out = {'iou_threshold': iou, **section, 'type': kind_of(section)}
    if not needs_our_stage(section) or any(spelt_out == each.nms(iou) for each in settings):
        return list(settings)
    return [*settings, OwnSetting('config', settings[0].kept, section=section)]


class ProposalStage:
    def __init__(self, detector: ConfigSubject) -> None:
        self.stock = find_heads(detector.model).rpn
        if type(self.stock) is not RPNHead:
            raise InputError(
                f'{detector.name} has no RPNHead, so it has no proposal NMS to vary. '
                'Compare it with others through `benchmark fps` or `benchmark nms`.'
            )
        self.cfg = self.stock.test_cfg
        try:
            self.iou_threshold = settings_of(self.stock, self.cfg).iou_threshold
        except Unsupported as error:
            raise InputError(
                f"{detector.name}'s proposals cannot be accelerated. {error}"
            ) from None
        self._ours = copy.copy(self.stock)
        accelerate_stages(self._ours)
        self._heads: dict[Setting, Any] = {}

    def head(self, setting: Setting) -> Any:
        if setting not in self._heads:
            head = copy.copy(self.stock if setting.method == 'stock' else self._ours)
            nms = setting.nms(self.iou_threshold)
            head.test_cfg = ConfigDict({**self.cfg, 'max_per_img': setting.kept, 'nms': nms})
            self._heads[setting] = head
        return self._heads[setting]

    def call(self, setting: Setting, maps: Maps, metas: Sequence[dict[str, Any]]) -> Call:
        return partial(self.head(setting).predict_by_feat, *maps, batch_img_metas=metas)

    def stage_settings(self, setting: Setting) -> ProposalSettings:
        return settings_of(self._ours, self.head(setting).test_cfg)

    def work(self, setting: Setting, maps: Maps, meta: dict[str, Any]) -> list[int]:
        """Candidates reached and IoU tests made, on one image. Only the fused kernel counts."""
        if setting.method == 'stock':
            return []
        logits, deltas = ([level.cpu() for level in output] for output in maps)
        work = proposal_work(logits, deltas, [meta['img_shape']], self.stage_settings(setting))
        return [] if work is None else work[0].tolist()

    def candidates(self, maps: Maps, meta: dict[str, Any], count: int) -> list[tuple[Tensor, ...]]:
        """For each level, the boxes, logits, anchors and anchor ids of its `count` best.

        MMDetection's code makes them, as they are the input of both stock's NMS and ours.
        """
        sizes = [level.shape[2:] for level in maps[0]]
        priors = self.stock.prior_generator.grid_priors(sizes, device=maps[0][0].device)
        levels, first = [], 0
        for scores, deltas, anchors in zip(*maps, priors, strict=True):
            logits = scores[0].permute(1, 2, 0).reshape(len(anchors), -1).float()
            logits = logits[:, 0] if self.stock.use_sigmoid_cls else logits[:, 0] - logits[:, 1]
            logits, best = logits.topk(min(count, len(logits)) if count > 0 else len(logits))
            codes = deltas[0].permute(1, 2, 0).reshape(-1, 4)[best].float()
            boxes = self.stock.bbox_coder.decode(anchors[best], codes, max_shape=meta['img_shape'])
            solid = (boxes[:, 2:] > boxes[:, :2]).all(1)
            levels.append(tuple(t[solid] for t in (boxes, logits, anchors[best], best + first)))
            first += len(anchors)
        return levels
