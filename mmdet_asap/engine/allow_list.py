"""Importing this lets torch's `weights_only` loader open mmengine's training checkpoints.

Beside tensors they hold the training log: HistoryBuffers of numpy arrays. The shipped configs
import this module, so that MMDetection's own tools can open such checkpoints too.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.utils import digit_version

from mmdet_asap.engine.weights import UnsafeObjectError

# Earlier torch cannot take this list, so its `weights_only` would refuse every training checkpoint.
SUPPORTED = digit_version(torch.__version__)[:2] >= (2, 6)


def _history_statistic(owner: object, name: str) -> Callable[..., Any]:
    """Stands in for `getattr`, which pickle uses for methods and which could reach any code."""
    if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
        raise UnsafeObjectError(f'the attribute {name!r} of {owner!r}')
    return getattr(HistoryBuffer, name)


def _allowed() -> list[Any]:
    builders = {'_reconstruct': np.empty(0).__reduce__()[0], 'scalar': np.int64().__reduce__()[0]}
    return [
        HistoryBuffer,
        (_history_statistic, 'builtins.getattr'),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in np.typecodes['All']},
        bytes,  # An empty array or string calls it.
        # numpy 1 and numpy 2 pickle the same functions under different names.
        *(
            (builder, f'numpy.{core}.multiarray.{name}')
            for name, builder in builders.items()
            for core in ('core', '_core')
        ),
    ]


def register() -> None:
    if SUPPORTED:
        torch.serialization.add_safe_globals(_allowed())


register()
