"""Our ops in ONNX's standard operators. Each function takes its op's arguments.

Shapes are those of `stages`. A batch's candidates are (B, N) tensors, as long as its fullest image
needs, in which `ABSENT` scores fill the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer

from ...ops import NeighborTable
from .heads import box_detections, dense_detections, rpn_proposals
from .loops import HELPERS
from .pooling import roi_align
from .tensors import OPSET


def to_onnx(program: Any, tables: Sequence[NeighborTable], **options: Any) -> Any:
    """`torch.onnx.export`. `tables` are those of the program's RPN, whose op gets them packed."""

    def proposals(logits: Any, deltas: Any, packed: Any, *arguments: Any) -> Any:
        return rpn_proposals(logits, deltas, tables, *arguments)

    ops = torch.ops.mmdet_asap
    translations: Any = {
        ops.rpn_proposals.default: proposals,
        ops.dense_detections.default: dense_detections,
        ops.box_detections.default: box_detections,
        ops.roi_align.default: roi_align,
    }
    exported: Any = torch.onnx.export(
        program,
        custom_translation_table=translations,
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
        **options,
    )
    for helper in HELPERS:  # torch leaves out the functions that a function calls
        function = ir.serde.deserialize_function(helper.to_function_proto())
        exported.model.functions[function.identifier()] = function
    # torch's whole optimiser takes most of an export's time, for what each runtime does again.
    passes.InlinePass()(exported.model)
    exported.model.functions.clear()
    optimizer.fold_constants(exported.model)
    for step in (passes.RemoveUnusedNodesPass, passes.RemoveUnusedOpsetsPass, passes.NameFixPass):
        step()(exported.model)
    return exported
