"""The base class of rescoring networks, and building one from its config."""

from abc import abstractmethod
from typing import Any

import numpy as np
from torch import Tensor

from mmdet_asap.errors import InputError
from mmdet_asap.rescoring.batches import Batch

try:
    from mmengine.model import BaseModel
except ImportError:  # Only training needs mmengine.
    from torch.nn import Module as BaseModel

_NETWORKS: dict[str, type] = {}


class RescoringNetwork(BaseModel):
    """Gives each detection of a batch a new score. A subclass's name is its `model.type`."""

    def __init_subclass__(cls) -> None:
        _NETWORKS[cls.__name__] = cls

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """(D, K) logits. The new score is the mean of their sigmoids."""

    def padded_logits(self, batch: Batch, real: Tensor) -> Tensor:
        """(B, N, K) logits, with no shape that depends on a value. Only export needs it.

        The batch's boxes, scores and labels are (B, N, ...), and `real` marks what is no padding.
        """
        raise NotImplementedError

    @abstractmethod
    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """(D,) losses, given the IoU targets."""

    def forward(
        self, inputs: Batch, data_samples: dict[str, Tensor] | None = None, mode: str = 'tensor'
    ) -> Tensor | dict[str, Tensor] | list[np.ndarray]:
        """By `mode`, returns the (D,) new scores, the loss, or a list of each image's scores."""
        logits = self.logits(inputs)
        if mode == 'loss' and data_samples is not None:
            weights = data_samples['weights']
            losses = self.losses(logits, data_samples['targets'])
            return {'loss': (losses * weights).sum() / weights.sum().clamp(min=1)}
        scores = logits.sigmoid().mean(1)
        if mode == 'predict':
            return [part.numpy() for part in scores.detach().cpu().split(inputs.counts.tolist())]
        return scores


def build_network(settings: dict[str, Any]) -> RescoringNetwork:
    """Builds a config's `model`. mmengine's registry would call whatever a stored file names."""
    arguments = dict(settings)
    name = arguments.pop('type', None)
    if str(name) not in _NETWORKS:
        raise InputError(
            f'model.type is {name!r}, which is no rescorer. '
            "Choose 'PairwiseRescorer' or 'ContextualRescorer', or import the module of your own."
        )
    try:
        return _NETWORKS[str(name)](**arguments)
    except TypeError as error:
        raise InputError(f'{error}. Correct the settings under "model".') from None


def check_counts(**settings: int) -> None:
    for name, value in settings.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f'{name} is {value!r}. Give a whole number of 1 or more.')
