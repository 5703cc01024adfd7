"""Acceleration for any Runner."""

from collections.abc import Mapping
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_asap.acceleration import accelerate
from mmdet_asap.files import StrPath
from mmdet_asap.layers import check_network
from mmdet_asap.models.registered import attach_scores, score_options
from mmdet_asap.ops.arguments import check_fraction
from mmdet_asap.rescoring.final_scores import Thresholds


@HOOKS.register_module()
class ASAPHook(Hook):
    """Calls `accelerate` on the runner's model when training, validation or testing starts.

    Its arguments are those of `accelerated`.
    """

    priority = 'VERY_HIGH'  # before hooks that copy the model
    # For a subclass that sets only gamma.
    network: str | None = None
    scores: Mapping[str, Any] = {}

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
        self.scores = score_options(rescorer, sort_rescored, final_score_thr)

    def before_run(self, runner: Runner) -> None:
        accelerate(runner.model, self.gamma, self.network)
        attach_scores(runner.model, **self.scores)
