"""`accelerated` and `two_scale`, which wrap a detector's type, `ASAPHook` and `ASAPRPNHead`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from mmdet.models.dense_heads import RPNHead
from mmdet.registry import HOOKS, MODELS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import nn

from ..acceleration import accelerate, attach_rescorer, attach_thresholds
from ..errors import InputError, Unsupported
from ..files import StrPath
from ..hosts.mmdet.rpn import RPNMixin
from ..hosts.mmdet.table import settings_of
from ..hosts.mmdet.two_scale import TwoScaleMixin
from ..hosts.stage import check_stock_methods
from ..hosts.swap import swap
from ..layers import check_network
from ..ops.arguments import check_fraction, check_positive
from ..ops.nms_config import read_rule
from ..ops.runtime import build
from ..rescoring.final_scores import Thresholds, read_thresholds
from ..stages import ProposalSettings

_SOFT_NMS = dict(type='soft_nms', method='gaussian', sigma=0.55)


def _score_options(rescorer: Any, sort_rescored: Any, final_score_thr: Any) -> dict[str, Any]:
    """Checks the keys that act on the final scores before the slow build, for `_attach_scores`."""
    if sort_rescored not in (False, True):
        raise InputError(f'sort_rescored is {sort_rescored!r}: set it to True or False.')
    read_thresholds(final_score_thr)
    return dict(rescorer=rescorer, sort_rescored=sort_rescored, final_score_thr=final_score_thr)


def _attach_scores(
    model: nn.Module, rescorer: Any = None, sort_rescored: bool = True, final_score_thr: Any = None
) -> nn.Module:
    if rescorer is not None:
        attach_rescorer(model, rescorer, sort_rescored)
    return model if final_score_thr is None else attach_thresholds(model, final_score_thr)


@MODELS.register_module()
def accelerated(
    base_type: str | type | None = None,
    gamma: float | None = None,
    rescorer: StrPath | None = None,
    network: str | None = None,
    sort_rescored: bool = True,
    final_score_thr: Thresholds | None = None,
    **arguments: Any,
) -> nn.Module:
    """A model type for configs: builds `base_type` from the other keys, and accelerates it.

    Args:
        gamma, network: as for `accelerate`.
        rescorer: a file from `mmdet-asap rescore train`, which then rescores the detections.
        sort_rescored: False keeps the detections in their order from before the rescorer.
        final_score_thr: what the final scores must exceed, as for `attach_thresholds`.
    """
    if base_type is None:
        raise InputError(
            "type='mmdet_asap.accelerated' needs the type that it replaces: add, for example, "
            "base_type='FasterRCNN'."
        )
    if base_type in (accelerated, 'mmdet_asap.accelerated'):
        raise InputError(
            'This config inherits one that is already accelerated: leave out type and base_type.'
        )
    scores = _score_options(rescorer, sort_rescored, final_score_thr)
    model = accelerate(MODELS.build({**arguments, 'type': base_type}), gamma, network)
    return _attach_scores(model, **scores)


def two_scale(
    detector_type: Any,
    zooms: Sequence[float] = (1.0, 0.6),
    valid_ranges: Sequence[Sequence[float | None]] = ((0, 180), (75, None)),
    merge_nms: Mapping[str, Any] | None = None,
    max_per_img: int = 100,
    rescorer: StrPath | None = None,
    sort_rescored: bool = True,
    final_score_thr: Thresholds | None = None,
    **detector: Any,
) -> nn.Module:
    """Builds a detector whose `predict` runs at each zoom. Its weights and training are unchanged.

    Args:
        detector_type: the `type` that the model had. The other keys of the model go to it.
        zooms: each scale, as a factor on the image that the test pipeline gives.
        valid_ranges: for each zoom, the least and the greatest root area of the boxes that it
            keeps, in the original image's pixels. None is no bound.
        merge_nms: the NMS across the scales. The default is Gaussian Soft-NMS with sigma 0.55.
        max_per_img: detections after the merge.
        rescorer: a file from `mmdet-asap rescore train`, which rescores the merged detections.
        sort_rescored, final_score_thr: as for `accelerated`, after the merge.
    """
    if not isinstance(zooms, list | tuple) or not zooms or len(zooms) != len(valid_ranges):
        raise InputError(f'zooms is {zooms!r}: give a list with a zoom for each of valid_ranges.')
    scales = [
        (check_positive('A zoom', zoom), *_read_range(bounds))
        for zoom, bounds in zip(zooms, valid_ranges, strict=True)
    ]
    nms_cfg = dict(_SOFT_NMS if merge_nms is None else merge_nms)
    read_rule(nms_cfg)
    scores = _score_options(rescorer, sort_rescored, final_score_thr)
    model = MODELS.build(dict(detector, type=detector_type))
    # A wrapping module would change the checkpoint's keys.
    model.asap_two_scale = dict(scales=scales, nms_cfg=nms_cfg, max_per_img=max_per_img)
    swap(model, TwoScaleMixin)
    return _attach_scores(model, **scores)


def _read_range(bounds: Any) -> tuple[float, float]:
    try:
        low, high = bounds
        low, high = float(low or 0), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not 0 <= low < high:
        raise InputError(f'{bounds!r} is not a valid range: give (least, greatest or None).')
    return low, high


@HOOKS.register_module()
class ASAPHook(Hook):
    """Calls `accelerate` on the runner's model when training, validation or testing starts.

    Its arguments are those of `accelerated`.
    """

    priority = 'VERY_HIGH'  # before hooks that copy the model

    def __init__(
        self,
        gamma: float | None = None,
        network: str | None = None,
        rescorer: StrPath | None = None,
        sort_rescored: bool = True,
        final_score_thr: Thresholds | None = None,
    ) -> None:
        check_network(network)
        self.network = network
        self.gamma = None if gamma is None else check_fraction('gamma', gamma)
        self.scores = _score_options(rescorer, sort_rescored, final_score_thr)

    def before_run(self, runner: Runner) -> None:
        accelerate(runner.model, self.gamma, self.network)
        _attach_scores(runner.model, **self.scores)


@MODELS.register_module()
class ASAPRPNHead(RPNMixin, RPNHead):
    """RPNHead, with its arguments and weights. The config's `nms.type` chooses the method.

    Where an accelerated RPNHead would run the stock code, this head refuses.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        build.load()  # a failure should come now, and not at the first validation
        settings_of(self, self.test_cfg)

    @classmethod
    def check_module(cls, module: Any, cfg: Any = None) -> ProposalSettings:
        try:
            if type(module).predict_by_feat is RPNMixin.predict_by_feat:  # or it may call them
                check_stock_methods(module, RPNHead, cls.bypasses)
            return module.stage_settings(cfg)
        except Unsupported as error:
            raise InputError(f'ASAPRPNHead cannot run, so use the stock RPNHead: {error}') from None

    def settings_or_warning(self, cfg: Any) -> ProposalSettings:
        return self.check_module(self, cfg)
