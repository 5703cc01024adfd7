"""Runs a .pt2 file on torch and our ops."""

import contextvars
import threading
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from ..files import verify_checksums
from ..layers.tensors import reusing_memory
from ..ops.runtime import build
from .metadata import KEY, Metadata, damaged, unloadable
from .packing import pack

aten = torch.ops.aten
_LOADING = threading.Lock()  # torch's loader keeps its state in a global


class TorchSession:
    name = 'torch'

    def __init__(self, path: str) -> None:
        try:
            verify_checksums(path)
            with zipfile.ZipFile(path) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith(f'/extra/{KEY}'))
                text = archive.read(name)
        except Exception as error:  # A damaged archive can raise anything.
            raise damaged(path) from error
        self.metadata = Metadata.from_json(text, path)
        build.load()
        try:
            with _LOADING, open(path, 'rb') as file:
                self.module = torch.export.load(file).module()
        except Exception as error:  # as from a later torch
            raise unloadable(path, 'torch', error) from error
        _pin_dtypes(self.module)
        with torch.no_grad(), torch.autocast('cpu', enabled=False):
            pack(self.module, self.metadata.network)
        self.module.recompile()

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        return call(self.module, inputs)


def call(program: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Runs a packed program, or its interpreter. The caller's torch settings have no effect."""
    # The program turns autocast on for its bf16 layers.
    autocast = torch.autocast('cpu', torch.bfloat16, enabled=False, cache_enabled=False)
    with torch.no_grad(), autocast, reusing_memory():
        # The layers note in the context that they have met NaN, which must end with this call.
        outputs = contextvars.copy_context().run(program, *map(torch.from_numpy, inputs))
    return [output.numpy() for output in outputs]


def _pin_dtypes(module: GraphModule) -> None:
    """Pins the dtype of each op that has no float input, so that torch's default is not used."""

    def is_float(node: Any) -> bool:
        return isinstance(value := node.meta.get('val'), torch.Tensor) and value.is_floating_point()

    for node in list(module.graph.nodes):
        is_op = isinstance(node.target, torch._ops.OpOverload)
        if not is_op or not is_float(node) or any(map(is_float, node.all_input_nodes)):
            continue
        dtype = node.meta['val'].dtype
        if any(own.name == 'dtype' and own.kwarg_only for own in node.target._schema.arguments):
            node.update_kwarg('dtype', dtype)
        else:
            with module.graph.inserting_after(node):
                cast = module.graph.call_function(aten.to.dtype)
            node.replace_all_uses_with(cast)
            cast.args = node, dtype
