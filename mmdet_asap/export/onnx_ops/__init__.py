"""Translates our ops into ONNX's standard operators. Each function takes its op's arguments.

Shape letters are those of `stages`. A batch's candidates are (B, N) tensors, where N is the most
that any image has. Padding has the score `ABSENT`, and never NaN, on which the runtimes disagree.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from onnx_ir.passes import common as passes
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule

from ...ops import NeighborTable
from .attention import deformable_attention
from .heads import box_detections, dense_detections, rpn_proposals
from .loops import HELPERS
from .pooling import roi_align
from .tensors import ABSENT, OPSET, Value, floats, op


def to_onnx(program: Any, tables: Sequence[NeighborTable], **options: Any) -> Any:
    """Runs `torch.onnx.export` with our translations.

    `tables` are the RPN's neighbour tables, which the program holds only in the kernels' form.
    """

    def proposals(logits: Any, deltas: Any, packed: Any, *arguments: Any) -> Any:
        return rpn_proposals(logits, deltas, tables, *arguments)

    ops = torch.ops.mmdet_asap
    translations: Any = {
        ops.rpn_proposals.default: proposals,
        ops.dense_detections.default: dense_detections,
        ops.box_detections.default: box_detections,
        ops.deformable_attention.default: deformable_attention,
        ops.roi_align.default: roi_align,
        torch.ops.aten.masked_fill.Scalar: _masked_fill,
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
    # Weights must be rounded to bf16 or int8 once, with their norms in them.
    rewriter.rewrite(exported.model, [fuse_batchnorm_into_conv_rule])
    for step in (passes.RemoveUnusedNodesPass, passes.RemoveUnusedOpsetsPass, passes.NameFixPass):
        step()(exported.model)
    return exported


def _masked_fill(tensor: Value, mask: Value, value: float) -> Value:
    """Writes `ABSENT` where a stage marks padding by NaN: OpenVINO compares NaN as greater."""
    number = floats(ABSENT) if isinstance(value, float) and math.isnan(value) else value
    return op.Where(mask, op.CastLike(number, tensor), tensor)
