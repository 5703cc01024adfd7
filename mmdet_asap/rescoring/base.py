"""What every rescoring network shares."""

from abc import abstractmethod
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mmdet_asap.errors import InputError
from mmdet_asap.rescoring.batches import Batch

try:
    from mmengine.model import BaseModel
    from mmengine.registry import MODELS
except ImportError:  # Only training needs mmengine.
    from torch.nn import Module as BaseModel

    MODELS = None

_SHIPPED: dict[str, type] = {}
Network = TypeVar('Network', bound=type)


class RescoringNetwork(BaseModel):
    """Gives each detection of a batch a new score."""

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
        """Return the (D,) new scores, or the 'loss', or to 'predict', each image's scores."""
        logits = self.logits(inputs)
        if mode == 'loss' and data_samples is not None:
            weights = data_samples['weights']
            losses = self.losses(logits, data_samples['targets'])
            return {'loss': (losses * weights).sum() / weights.sum().clamp(min=1)}
        scores = logits.sigmoid().mean(1)
        if mode == 'predict':
            return [part.numpy() for part in scores.detach().cpu().split(inputs.counts.tolist())]
        return scores


def register(kind: Network) -> Network:
    """Makes the class a `model.type`, with or without mmengine's registry."""
    _SHIPPED[kind.__name__] = kind
    if MODELS is not None:
        MODELS.register_module(module=kind)
    return kind


def build_network(settings: dict[str, Any]) -> RescoringNetwork:
    arguments = dict(settings)
    name = arguments.pop('type', None)
    # Looked up here, because MODELS.build would call whatever a file names.
    kind = (_SHIPPED if MODELS is None else MODELS.module_dict).get(str(name))
    if not (isinstance(kind, type) and issubclass(kind, RescoringNetwork)):
        raise InputError(
            f'model.type is {name!r}, which is no rescorer. '
            "Choose 'PairwiseRescorer' or 'ContextualRescorer', or import the module of your own."
        )
    try:
        return kind(**arguments)
    except TypeError as error:
        raise InputError(f'{error}. Correct the settings under "model".') from None


def check_shares(**settings: float) -> None:
    for name, value in settings.items():
        if not isinstance(value, int | float) or not 0 <= value <= 1:
            raise InputError(f'{name} is {value!r}. Give a number from 0 to 1.')


def check_positive(**settings: int) -> None:
    for name, value in settings.items():
        if not isinstance(value, int) or value < 1:
            raise InputError(f'{name} is {value!r}. Give a whole number of 1 or more.')
