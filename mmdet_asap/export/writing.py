"""Traces a graph with torch.export, and writes it as .pt2 or .onnx."""

import ast
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import export

from ..errors import ASAPError, BuildError, InputError
from .graph import Graph
from .metadata import INPUTS, KEY, OUTPUTS, OUTSIDE, Metadata
from .resizing import ResizeRule

_LEAST_TORCH = '2.10'
_ONNX_PACKAGES = 'onnx', 'onnxscript', 'onnxruntime'
_MOST_ONNX_BYTES = 2000 * 10**6  # of weights; protobuf ends at 2 GiB


def check_format(graph: Graph, suffix: str) -> None:
    """Raises if this graph cannot be written in this format, here."""
    if torch.__version__ < _LEAST_TORCH:  # a version, and no plain string
        raise BuildError(f'Export needs torch {_LEAST_TORCH} or later. Upgrade it.')
    if suffix != '.onnx':
        return
    if not all(map(find_spec, _ONNX_PACKAGES)):
        raise BuildError(f'An .onnx file needs more. Run `pip install {" ".join(_ONNX_PACKAGES)}`.')
    if sum(weight.nbytes for weight in graph.parameters()) > _MOST_ONNX_BYTES:
        raise InputError('The weights exceed the 2 GB that an .onnx file holds. Export a .pt2.')
    for level in graph.heads.proposals.levels if graph.heads.proposals else ():
        if level.prefilter or max(level.table.steps) > 1:
            name = graph.model.rpn_head.test_cfg.nms['type'] if level.prefilter else 'strided_above'
            raise InputError(f'{name} has no ONNX form. Give --exact-nms, or export a .pt2.')


def write(program: Any, graph: Graph, metadata: Metadata, path: Path) -> None:
    with _quiet():
        if path.suffix.lower() == '.onnx':
            _write_onnx(program, graph, metadata, path)
        else:
            with path.open('wb') as file:
                export.save(program, file, extra_files={KEY: metadata.to_json()})


def is_layer(scopes: Iterable[str]) -> bool:
    """Whether a node within these modules of a graph belongs to the network."""
    return any(scope.startswith('model.') and 'roi_extractor' not in scope for scope in scopes)


def trace(graph: Graph, rule: ResizeRule) -> Any:
    size = rule.sizes(300, 400)[-1]
    # Two images, as torch would take a batch of one for a constant.
    example = torch.zeros(2, *size, 3, dtype=torch.uint8), torch.ones(2, 2), torch.ones(2, 2)
    # The model pads last, which may undo the pipeline's multiple.
    multiple = rule.multiple if rule.pad_multiple % rule.multiple else rule.pad_multiple
    batch = export.Dim('batch')
    sides = [export.Dim(name, min=1) for name in ('rows', 'columns')]
    free = {} if rule.size else {i + 1: multiple * side for i, side in enumerate(sides)}
    shapes = {0: batch, **free}, {0: batch}, {0: batch}
    try:
        # Otherwise torch would rule out maps with a side of 1, which thin pictures have.
        any_size = torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore
        with torch.no_grad(), any_size, _quiet():
            program = export.export(graph.eval(), example, dynamic_shapes=shapes, strict=False)
    except ASAPError:
        raise
    except Exception as error:  # A user's layers can raise anything.
        cause = f'{type(error).__name__}: {str(error).strip().splitlines()[0]}'
        if free:
            raise InputError(
                f'This network does not export for every image size ({cause}). '
                f'Give one, such as --size {size[0]} {size[1]}.'
            ) from error
        raise InputError(f'torch.export cannot trace this network ({cause}).') from error
    program.example_inputs = None  # they would be saved
    return program


def _write_onnx(program: Any, graph: Graph, metadata: Metadata, path: Path) -> None:
    from .onnx_ops import to_onnx

    proposals = graph.heads.proposals
    try:
        outputs = OUTPUTS[: len(program.graph_signature.user_outputs)]
        tables = proposals.tables if proposals else []
        exported = to_onnx(program, tables, input_names=INPUTS, output_names=outputs)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(f'torch cannot write this network as ONNX ({cause}). Use .pt2.') from error
    _mark_stages(exported.model.graph)
    exported.model.metadata_props[KEY] = metadata.to_json()
    exported.save(path, external_data=False)


def _mark_stages(graph: Any) -> None:
    """Names what lies outside the network, for viewers and profilers."""
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get('pkg.torch.onnx.name_scopes', '[]'))
        if not (is_layer(scopes) or (not scopes and node.op_type in ('Conv', 'Gemm'))):
            node.name = f'{OUTSIDE}{node.name}'
            for value in node.outputs:
                if not value.is_graph_output():
                    value.name = f'{OUTSIDE}{value.name}'
        node.metadata_props.clear()  # it holds the paths of the source files


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log and warn of their own internals."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter('ignore')
            yield
    finally:
        logging.disable(logging.NOTSET)
