"""Traces a graph with torch.export, and writes it as .pt2 or .onnx."""

import ast
import copy
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from mmdet.models import BBoxHead, DETRHead, FCNMaskHead, MaskFormerHead, SOLOV2Head
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from torch import Tensor, export, nn
from torch.utils import _pytree as pytree

from ..errors import ASAPError, BuildError, InputError
from ..files import StrPath, replacing
from ..predict.metadata import (
    CHECKSUM_DIGITS,
    CHECKSUM_KEY,
    HEAD_OUTPUT,
    INPUTS,
    KEY,
    OUTPUTS,
    OUTSIDE,
    TAKES_PRECISION,
    Metadata,
    brief,
    checksum,
    read_onnx_metadata,
)
from ..predict.resizing import ResizeRule
from .graph import Graph
from .traceable import traceable

_LEAST_TORCH = '2.10'
_ONNX_PACKAGES = 'onnx', 'onnxscript', 'onnxruntime'
_MOST_ONNX_BYTES = 2000 * 10**6  # of weights; protobuf ends at 2 GiB
_TRACED_PICTURE = 300, 400
_HEADS = BaseDenseHead, BBoxHead, FCNMaskHead, DETRHead, SOLOV2Head


def check_format(graph: Graph, suffix: str, network: str = 'fp32') -> None:
    """Raises if this graph cannot be written in this format, here."""
    if torch.__version__ < _LEAST_TORCH:  # a version, and no plain string
        raise BuildError(f'Export needs torch {_LEAST_TORCH} or later. Upgrade it.')
    if suffix != '.onnx':
        return
    packages = *_ONNX_PACKAGES, *['nncf'] * (network == 'int8')
    if missing := ' '.join(name for name in packages if not find_spec(name)):
        raise BuildError(f'An .onnx file in {network} needs more. Run `pip install {missing}`.')
    if sum(weight.nbytes for weight in graph.parameters()) > _MOST_ONNX_BYTES:
        raise InputError('The weights exceed the 2 GB that an .onnx file holds. Export a .pt2.')
    for level in graph.heads.proposals.levels if graph.heads.proposals else ():
        if level.prefilter or max(level.table.steps) > 1:
            name = graph.model.rpn_head.test_cfg.nms['type'] if level.prefilter else 'strided_above'
            raise InputError(f'{name} has no ONNX form. Give --exact-nms, or export a .pt2.')


def size_advice(rule: ResizeRule) -> str:
    """Returns a `--size` flag that this pipeline accepts."""
    height, width = (side + -side % rule.size_step for side in rule.sizes(*_TRACED_PICTURE)[-1])
    return f'--size {height} {width}'


@contextmanager
def on_head_outputs(model: nn.Module, visit: Callable[..., Tensor | None]) -> Iterator[None]:
    """Calls `visit(tensor, head, place)` on each raw output of a head, as the model runs.

    `place` is the output's among the head's. A tensor that it returns replaces that output.
    Mask2Former's head gives the maps of its pixel decoder.
    """

    def visited(head: nn.Module, place: int, tensor: Tensor) -> Tensor:
        return tensor if (new := visit(tensor, head, place)) is None else new

    def hook(head: nn.Module, layer: nn.Module, inputs: Any, outputs: Any) -> Any:
        if isinstance(outputs, Tensor):
            return visited(head, 0, outputs)
        return tuple(
            pytree.tree_map_only(Tensor, partial(visited, head, place), output)
            for place, output in enumerate(outputs)
        )

    with ExitStack() as hooks:
        ranker = query_ranker(model)
        for head in model.modules():
            if isinstance(head, _HEADS) or head is ranker:
                # With a hook of its own, a MaskFormerHead would make every layer's masks.
                layer = head.pixel_decoder if isinstance(head, MaskFormerHead) else head
                hooks.enter_context(layer.register_forward_hook(partial(hook, head)))
        yield


def query_ranker(model: Any) -> nn.Module | None:
    """Returns the layer by whose logits a two-stage DETR chooses its queries among the cells."""
    if not getattr(model, 'as_two_stage', False) or model.bbox_head.share_pred_layer:
        return None
    return model.bbox_head.cls_branches[model.decoder.num_layers]


def trace(graph: Graph, metadata: Metadata) -> Any:
    """Traces the graph. The program returns its outputs, and then the heads' raw outputs."""
    rule, pairs = metadata.resize, 2 + metadata.takes_original_sizes
    count = metadata.batch_size or 2  # torch would take a batch of one for a constant
    pixels = torch.from_numpy(rule.apply(np.zeros((*_TRACED_PICTURE, 3), np.uint8)).pixels)
    images = pixels.repeat(count, 1, 1, 1)
    example = images, *(torch.ones(count, 2) for _ in range(pairs))
    batch = {} if metadata.batch_size else {0: export.Dim('batch')}
    rows, columns = (rule.input_multiple * export.Dim(name, min=1) for name in ('rows', 'columns'))
    shapes = batch if rule.size else {**batch, 1: rows, 2: columns}, *[batch] * pairs
    raw: list[Tensor] = []
    try:
        with (
            torch.no_grad(),
            quiet(),
            # Otherwise torch would rule out maps with a side of 1, which thin pictures have.
            torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore
            traceable(graph.model),
            on_head_outputs(graph.model, lambda tensor, *_: raw.append(tensor)),
            graph.register_forward_hook(lambda _, inputs, outputs: (*outputs, *raw)),
        ):
            program = export.export(graph.eval(), example, dynamic_shapes=shapes, strict=False)
    except ASAPError:
        raise
    except Exception as error:  # A user's layers can raise anything.
        if rule.size:
            raise InputError(f'torch.export cannot trace this network ({brief(error)}).') from error
        raise InputError(
            f'This network does not export for every image size ({brief(error)}). '
            f'Give one, such as {size_advice(rule)}.'
        ) from error
    program.example_inputs = None  # they would be saved
    return program


def pt2_bytes(program: Any, graph: Graph, metadata: Metadata) -> bytes:
    """Returns the content of a .pt2 file. torch's own writer aborts the process if a write fails.

    As in an .onnx file, the heads' raw outputs are no outputs, but are named for the check.
    """
    program, results = copy.copy(program), _count_results(metadata)
    program._graph_module = copy.deepcopy(program.graph_module)
    program._graph_signature = copy.deepcopy(program.graph_signature)
    program._module_call_graph = [copy.copy(entry) for entry in program.module_call_graph]
    output, root = program.graph.output_node(), program.module_call_graph[0]
    for number, node in enumerate(output.args[0][results:]):
        node.name = HEAD_OUTPUT.format(number)
    output.args = (output.args[0][:results],)
    del program.graph_signature.output_specs[results:]
    root.signature = replace(root.signature, out_spec=pytree.tree_structure((0,) * results))
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop('stack_trace', None)  # it holds the paths of the source files
            if graph.takes_precision(scopes_of(node)):
                node.meta['custom'] = {TAKES_PRECISION: True}
    with quiet():
        export.save(program, buffer := io.BytesIO(), extra_files={KEY: metadata.to_json()})
    return buffer.getvalue()


def onnx_model(program: Any, graph: Graph, metadata: Metadata) -> Any:
    """Returns the program as an fp32 `onnx.ModelProto`, without metadata."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from .onnx_ops import to_onnx

    tables = graph.heads.proposals.tables if graph.heads.proposals else []
    results = _count_results(metadata)
    raw = range(len(program.graph_signature.user_outputs) - results)
    inputs = INPUTS[: len(program.graph_signature.user_inputs)]
    outputs = *OUTPUTS[:results], *map(HEAD_OUTPUT.format, raw)
    try:
        with quiet():
            exported = to_onnx(program, tables, input_names=inputs, output_names=outputs)
    except torch.onnx.OnnxExporterError as error:
        cause = brief(error.__cause__ or error)
        raise InputError(f'torch cannot write this network as ONNX ({cause}). Use .pt2.') from error
    _mark_nodes(exported.model.graph, graph)
    for _ in raw:
        exported.model.graph.outputs.pop()
    ClearMetadataAndDocStringPass()(exported.model)  # they hold the paths of the source files
    return exported.model_proto


def onnx_bytes(model: Any, metadata: Metadata) -> bytes:
    """Returns the content of an .onnx file, which ends with its metadata and its checksum."""
    del model.metadata_props[:]
    model.metadata_props.add(key=KEY, value=metadata.to_json())
    model.metadata_props.add(key=CHECKSUM_KEY, value='0' * CHECKSUM_DIGITS)
    content = model.SerializeToString()
    return content[:-CHECKSUM_DIGITS] + checksum(content)


def prefer_runtime(path: StrPath, runtime: str) -> None:
    """Records in an .onnx file which runtime `Detector` takes for it, where that is installed."""
    import onnx

    if (metadata := read_onnx_metadata(path)).runtime != runtime:
        content = onnx_bytes(onnx.load(path), replace(metadata, runtime=runtime))
        with replacing(path) as scratch:
            scratch.write_bytes(content)


def _count_results(metadata: Metadata) -> int:
    return len(OUTPUTS) - (metadata.mask_threshold is None)


def _mark_nodes(nodes: Any, graph: Graph) -> None:
    """Names the ONNX nodes that take the file's precision, and those outside the network."""
    for node in nodes:
        scopes = ast.literal_eval(node.metadata_props.get('pkg.torch.onnx.name_scopes', '[]'))
        if graph.takes_precision(scopes):
            node.name = f'{TAKES_PRECISION}{node.name}'
        elif not is_layer(scopes):
            node.name = f'{OUTSIDE}{node.name}'
            for value in node.outputs:
                if not value.is_graph_output():
                    value.name = f'{OUTSIDE}{value.name}'


def scopes_of(node: torch.fx.Node) -> list[str]:
    """Returns the paths of the modules within which a traced op ran, the outermost first."""
    return [path for path, _ in node.meta.get('nn_module_stack', {}).values()]


def is_layer(scopes: Iterable[str]) -> bool:
    """Whether a node within these modules of a graph belongs to the network."""
    return any(scope.startswith('model.') and 'roi_extractor' not in scope for scope in scopes)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides what the exporters log and warn about their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(logging.NOTSET)
