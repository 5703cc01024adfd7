"""Acceleration for any Runner."""

import os
from collections.abc import Sequence

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_asap.hosts.network import check_network
from mmdet_asap.models import accelerate
from mmdet_asap.ops.arguments import check_fraction
from mmdet_asap.rescoring.options import ScoreOptions


@HOOKS.register_module()
class ASAPHook(Hook):
    """Calls `accelerate` on the runner's model when training, validation or testing starts.

    Its arguments are those of `accelerated`.
    """

    priority = 'VERY_HIGH'  # before hooks that copy the model
    # For a hook that release 0.1 pickled, or a subclass that sets only gamma.
    network: str | None = None
    scores = ScoreOptions(None, False, None)

    def __init__(
        self,
        gamma: float | None = None,
        network: str | None = None,
        rescorer: str | os.PathLike[str] | None = None,
        sort_rescored: bool = False,
        final_score_thr: float | Sequence[float] | None = None,
    ) -> None:
        check_network(network)
        self.network = network
        self.gamma = None if gamma is None else check_fraction('gamma', gamma)
        self.scores = ScoreOptions(rescorer, sort_rescored, final_score_thr)

    def before_run(self, runner: Runner) -> None:
        accelerate(runner.model, self.gamma, self.network)
        self.scores.apply(runner.model)
