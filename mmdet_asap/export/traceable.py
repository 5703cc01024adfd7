"""Lets a model's transformer layers be traced for any image size and batch.

The stock methods read sizes as Python numbers, which a trace turns into constants. Other forms take
their places only while export traces, so the check compares a file with the stock code.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch.overrides import TorchFunctionMode

from ..hosts.stage import has_stock_methods
from . import detr_forms, swin_forms

# These ask whether a side is 1, to choose between a view and a copy, or whether it is long enough.
# The program holds the ops themselves, which ask again as they run.
_FOR_ANY_SIZE = {
    *('contiguous', 'reshape', 'flatten', 'view', 'linear', 'matmul', 'einsum', 'topk'),
    *('group_norm', 'layer_norm', 'multi_head_attention_forward', 'gru', 'lstm'),
}


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Puts the traceable forms in the place of the model's stock methods."""
    with ExitStack() as restore, _AnySize():
        for module in model.modules():
            for kind, name, form in (*swin_forms.FORMS, *detr_forms.FORMS):
                if isinstance(module, kind) and name not in vars(module):
                    if has_stock_methods(module, kind, [name]):
                        vars(module)[name] = partial(form, module)
                        restore.callback(vars(module).pop, name)
        yield


class _AnySize(TorchFunctionMode):
    """Keeps some of torch's own functions from narrowing the sizes that a trace is valid for."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.linspace:  # which takes no symbolic number of steps
            return _linspace(*args, **kwargs or {})
        if getattr(func, '__name__', '') in _FOR_ANY_SIZE and (fake := detect_fake_mode(args)):
            with fake.shape_env.suppress_guards():  # type: ignore[union-attr]
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    places = torch.arange(steps, dtype=torch.float32)
    values = start + places * ((end - start) / places[-1:].clamp(min=1))
    return values.to(options.get('dtype') or torch.float32)
