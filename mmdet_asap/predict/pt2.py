"""Runs a .pt2 file on torch and our ops."""

import threading
import zipfile
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..files import verify_checksums
from ..ops.runtime import build
from .metadata import KEY, Metadata, damaged, unloadable

aten = torch.ops.aten
_LOADING = threading.Lock()  # torch's loader keeps its state in a global


class TorchSession:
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
        _prepare_convolutions(self.module)
        self.module.recompile()

    def run(self, *inputs: np.ndarray) -> list[np.ndarray]:
        with torch.no_grad(), torch.autocast('cpu', enabled=False):
            return [output.numpy() for output in self.module(*map(torch.from_numpy, inputs))]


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


@torch.no_grad()
def _prepare_convolutions(module: GraphModule) -> None:
    """Folds batch norm and lays the weights out channels-last, as the ONNX runtimes do."""

    def stored(*nodes: Any) -> list[Any] | None:
        if any(node is not None and node.op != 'get_attr' for node in nodes):
            return None
        return [node and attrgetter(node.target)(module) for node in nodes]

    graph = module.graph
    for conv in graph.find_nodes(op='call_function', target=aten.conv2d.default):
        if not (own := stored(*(*conv.args, None)[1:3])):
            continue
        norm, *others = conv.users or [conv]
        if norm.target is aten.batch_norm.default and not others and not norm.args[5]:
            if numbers := stored(*norm.args[1:5]):
                scale, shift, mean, variance = numbers
                statistics = mean, variance, norm.args[7]
                own = list(fuse_conv_bn_weights(own[0], own[1], *statistics, scale, shift))
                norm.replace_all_uses_with(conv)
                graph.erase_node(norm)
        own[0] = own[0].contiguous(memory_format=torch.channels_last)
        with graph.inserting_before(conv):
            for place, tensor in enumerate(own):
                if tensor is not None:
                    module.register_buffer(name := f'{conv.name}_{place}_ready', tensor.detach())
                    own[place] = graph.get_attr(name)
        conv.args = conv.args[0], *own, *conv.args[3:]
    for node in graph.find_nodes(op='get_attr'):
        if not node.users:
            graph.erase_node(node)
    module.delete_all_unused_submodules()
