"""`accelerate`: finds a model's host, has it replace what it can, and logs the outcome."""

import importlib
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from .errors import InputError
from .hosts.network import check_network
from .lineage import lineage, unwrapped
from .log import log
from .ops.arguments import check_fraction

Model = TypeVar('Model')

# Each is a framework's package, and its adapter in hosts/.
_HOSTS = ('mmdet', 'detectron2', 'torchvision')


def accelerate(model: Model, gamma: float | None = None, network: str | None = None) -> Model:
    """Replaces the post-processing and RoI pooling that it knows, logs it, and returns `model`.

    Args:
        model: a detector, any module that holds detectors or heads, or Detectron2's
            DefaultPredictor.
        gamma: makes test-time proposals use ASAP-NMS. With None, results stay as they were.
        network: 'fp32' folds batch norm and goes channels-last for inference, and 'bf16' also
            multiplies in that type. None leaves the layers alone.
    """
    root = unwrapped(model)
    if not isinstance(root, nn.Module):
        raise InputError(
            f'accelerate takes a built model, not a {type(model).__name__}: in a config, use '
            "type='mmdet_asap.accelerated'."
        )
    if gamma is not None:
        gamma = check_fraction('gamma', gamma)
    check_network(network)
    packages = {package for module in root.modules() for package, _ in lineage(module)}
    # A host yields nothing for a model that only borrows its layers, such as a backbone.
    lines = [
        line
        for host in _HOSTS
        if host in packages
        for line in importlib.import_module(f'.hosts.{host}', __package__).accelerate(
            root, gamma, network
        )
    ]
    for text, warns in lines or _of_no_host(root, gamma, network):
        log(text, warns)
    return model


def _of_no_host(
    model: nn.Module, gamma: float | None, network: str | None
) -> Iterable[tuple[str, bool]]:
    yield f'left {type(model).__name__}: it has no dense head and no RoI box head', True
    if gamma is not None:
        yield f'gamma={gamma} has no effect: no RPN head here can use ASAP-NMS', True
    if network is not None:
        yield f'network={network!r} has no effect: this is no detector that mmdet_asap knows', True
