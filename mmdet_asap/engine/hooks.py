"""Acceleration for any Runner."""

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmdet_asap.hosts.network import check_network
from mmdet_asap.models import accelerate
from mmdet_asap.ops.arguments import check_fraction


@HOOKS.register_module()
class ASAPHook(Hook):
    """Calls `accelerate` on the runner's model when training, validation or testing starts."""

    priority = 'VERY_HIGH'  # before hooks that copy the model

    def __init__(self, gamma: float | None = None, network: str | None = None) -> None:
        check_network(network)
        self.network = network
        self.gamma = None if gamma is None else check_fraction('gamma', gamma)

    def before_run(self, runner: Runner) -> None:
        accelerate(runner.model, self.gamma, self.network)
