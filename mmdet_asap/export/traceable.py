"""Forms of MMDetection's transformer layers that can be traced for any image size and batch.

The stock methods read sizes as Python numbers, which a trace turns into constants. These take
their places only while export traces, so the check compares a file with the stock code.
Here `spatial_shapes` is a list of each level's (height, width), and not a tensor.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.ops import MultiScaleDeformableAttention
from mmdet import models
from mmdet.models.backbones.swin import ShiftWindowMSA
from mmdet.models.layers import AdaptivePadding, MSDeformAttnPixelDecoder, PatchMerging
from torch import Tensor, nn
from torch._guards import detect_fake_mode
from torch.overrides import TorchFunctionMode

from ..hosts.mmdet.attention import attend
from ..hosts.stage import has_stock_methods
from ..layers.tokens import as_tokens

Shapes = Sequence[tuple[int, int]]

# These ask whether a side is 1, to choose between a view and a copy, or whether it is long enough.
# The program holds the ops themselves, which ask again as they run.
_FOR_ANY_SIZE = {
    *('contiguous', 'reshape', 'flatten', 'view', 'linear', 'matmul', 'einsum', 'topk'),
    *('group_norm', 'layer_norm', 'multi_head_attention_forward', 'gru', 'lstm'),
}


@contextmanager
def traceable(model: nn.Module) -> Iterator[None]:
    """Puts these forms in the place of the model's stock methods."""
    with ExitStack() as restore, _AnySize():
        for module in model.modules():
            for kind, name, form in _FORMS:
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


# Swin


def _adaptive_padding(self: Any, x: Tensor) -> Tensor:
    below, right = (
        torch.sym_max(((side - 1) // step) * step + (kernel - 1) * gap + 1 - side, 0)
        if (kernel - 1) * gap + 1 < step
        else ((side - 1) // step) * step + (kernel - 1) * gap + 1 - side
        for side, kernel, step, gap in zip(
            x.shape[2:], self.kernel_size, self.stride, self.dilation, strict=True
        )
    )
    top, left = (below // 2, right // 2) if self.padding == 'same' else (0, 0)
    return F.pad(x, [left, right - left, top, below - top])


def _patch_merging(self: Any, x: Tensor, size: tuple[int, int]) -> tuple[Tensor, tuple[int, int]]:
    unfold = self.sampler
    x = x.unflatten(1, size).permute(0, 3, 1, 2)
    x = self.adap_padding(x) if self.adap_padding else x
    x = F.pad(x, [unfold.padding[1]] * 2 + [unfold.padding[0]] * 2) if any(unfold.padding) else x
    rows, columns = (  # (patches, kernel) each
        torch.arange((side - (kernel - 1) * gap - 1) // step + 1)[:, None] * step
        + torch.arange(kernel) * gap
        for side, kernel, step, gap in zip(
            x.shape[2:], unfold.kernel_size, unfold.stride, unfold.dilation, strict=True
        )
    )
    places = _in_windows((rows, columns), x.shape[3])
    patches = x.flatten(2).transpose(1, 2).index_select(1, places.flatten())
    x = patches.unflatten(1, places.shape).transpose(2, 3).flatten(2)
    return self.reduction(self.norm(x) if self.norm else x), (rows.shape[0], columns.shape[0])


def _shifted_windows(self: Any, query: Tensor, size: tuple[int, int]) -> Tensor:
    """Pads, shifts and cuts the map into windows by one gather, and undoes that by another."""
    side, shift, width = self.window_size, self.shift_size, size[1]
    sources, targets, regions = [], [], []
    for length in size:
        count = (length + side - 1) // side
        places = torch.arange(count * side).view(count, side)  # in the shifted map
        is_wrapped = places >= count * side - shift
        sources.append(torch.where(is_wrapped, places - count * side, places) + shift)
        regions.append(is_wrapped.long())
        own = torch.arange(length) - shift
        targets.append(torch.where(own < 0, own + count * side, own))
    outside = _in_windows(((own >= n).long() for own, n in zip(sources, size, strict=True)), 1)
    places = torch.where(outside > 0, size[0] * width, _in_windows(sources, width))
    windows = F.pad(query, (0, 0, 0, 1)).index_select(1, places.flatten())  # padding is the last
    windows = windows.unflatten(1, places.shape)

    attention, cells = self.w_msa, side * side
    bias = attention.relative_position_bias_table[attention.relative_position_index.view(-1)]
    bias = bias.view(cells, cells, -1).permute(2, 0, 1)
    if shift:
        region = _in_windows(regions, 2)
        bias = bias + (region[:, None, :, None] != region[:, None, None]).float() * -100
    q, k, v = (
        attention.qkv(windows).unflatten(3, (3, attention.num_heads, -1)).movedim(2, 4).unbind(2)
    )
    weights = ((q * attention.scale) @ k.transpose(3, 4) + bias).softmax(4)
    windows = attention.proj((weights @ v).transpose(2, 3).flatten(3))

    rows, columns = targets
    window = rows[:, None] // side * sources[1].shape[0] + columns // side
    places = window * cells + rows[:, None] % side * side + columns % side
    return windows.flatten(1, 2).index_select(1, places.flatten())


def _in_windows(sides: Iterable[Tensor], width: int) -> Tensor:
    """(windows, cells) of `row * width + column`, from each side's (windows, cells)."""
    rows, columns = sides
    return (rows[:, None, :, None] * width + columns[:, None]).flatten(2).flatten(0, 1)


# The DETR family. In place of the samples, `pre_transformer` gets the (B, H, W) padding mask.


def _detr_inputs(self: Any, maps: Sequence[Tensor], padding: Tensor) -> tuple[dict, dict]:
    mask = _mask_of(maps[-1], padding)
    positions, mask = as_tokens(self.positional_encoding(mask)), mask.flatten(1)
    encoder = dict(feat=as_tokens(maps[-1]), feat_mask=mask, feat_pos=positions)
    return encoder, dict(memory_mask=mask, memory_pos=positions)


def _deformable_inputs(self: Any, maps: Sequence[Tensor], padding: Tensor) -> tuple[dict, dict]:
    masks = [_mask_of(own, padding) for own in maps]
    positions = [
        as_tokens(self.positional_encoding(own)) + self.level_embed[level]
        for level, own in enumerate(masks)
    ]
    mask = torch.cat([own.flatten(1) for own in masks], 1)
    levels = dict(
        spatial_shapes=[tuple(own.shape[2:]) for own in maps],
        level_start_index=None,
        valid_ratios=torch.stack([self.get_valid_ratio(own) for own in masks], 1),
    )
    tokens = torch.cat([as_tokens(own) for own in maps], 1)
    encoder = dict(feat=tokens, feat_mask=mask, feat_pos=torch.cat(positions, 1), **levels)
    return encoder, dict(memory_mask=mask, **levels)


def _mask_of(maps: Tensor, padding: Tensor) -> Tensor:
    """The padding mask at a map's size. The runtimes' nearest resizing rounds in other ways."""
    for axis, length in enumerate(maps.shape[2:], 1):
        step = torch.full((1,), padding.shape[axis], dtype=torch.float32) / length
        # OpenVINO's quotient can fall just short of a whole number.
        step = torch.where(step.round() * length == padding.shape[axis], step.round(), step)
        padding = padding.index_select(axis, (torch.arange(length) * step).long())
    return padding


def _encoder_proposals(
    self: Any, memory: Tensor, memory_mask: Tensor, spatial_shapes: Shapes
) -> tuple[Tensor, Tensor]:
    """A two-stage DETR's box for each cell. Cells within 1% of an edge get none.

    On a side of 50 cells the first lies right on that bound, and OpenVINO's division is inexact.
    So whole numbers decide here.
    """
    boxes, are_inner = [], []
    masks = memory_mask.split([height * width for height, width in spatial_shapes], 1)
    for level, (mask, (height, width)) in enumerate(zip(masks, spatial_shapes, strict=True)):
        real = (~mask).long().unflatten(1, (height, width))
        sides = torch.stack([real[:, 0].sum(1), real[:, :, 0].sum(1)], 1)[:, None]
        grid = torch.meshgrid(torch.arange(height), torch.arange(width), indexing='ij')
        cells, size = torch.stack(grid[::-1], 2).flatten(0, 1), 0.05 * 2**level
        is_inner = (100 * cells + 50 > sides) & (100 * cells + 50 < 99 * sides)
        is_inner = is_inner[..., :1] & is_inner[..., 1:]
        are_inner.append(is_inner if size < 0.99 else torch.zeros_like(is_inner))
        boxes.append(F.pad((cells.float() + 0.5) / sides.float(), (0, 2), value=size))
    is_void, shares = memory_mask[..., None] | ~torch.cat(are_inner, 1), torch.cat(boxes, 1)
    memory = self.memory_trans_norm(self.memory_trans_fc(memory.masked_fill(is_void, 0)))
    shares = shares.masked_fill(is_void, 0.5)
    return memory, (shares / (1 - shares)).log().masked_fill(is_void, torch.inf)


def _dino_decoder(
    self: Any, memory: Tensor, memory_mask: Tensor, dn_mask: None, **rest: Any
) -> dict:
    states, references = self.decoder(
        value=memory,
        key_padding_mask=memory_mask,
        self_attn_mask=dn_mask,
        reg_branches=self.bbox_head.reg_branches,
        **rest,
    )
    return dict(hidden_states=states, references=list(references))


def _attention(self: Any, *args: Any, **kwargs: Any) -> Any:
    """mmcv asks for the weights of attention, which are slow, and drops them."""
    return nn.MultiheadAttention.forward(self, *args, **{'need_weights': False, **kwargs})


def _deformable_attention(self: Any, *args: Any, spatial_shapes: Shapes, **kwargs: Any) -> Tensor:
    sides = [torch.full((1,), side, dtype=torch.int64) for own in spatial_shapes for side in own]
    return attend(self, *args, spatial_shapes=torch.cat(sides).view(-1, 2), **kwargs)


def _pixel_decoder(self: Any, maps: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Mask2Former's. No map is padded, so the encoder's own reference points are stock's."""
    count = self.num_encoder_levels
    encoded = maps[::-1][:count]
    shapes = [tuple(own.shape[2:]) for own in encoded]
    positions = [
        as_tokens(self.postional_encoding(torch.zeros_like(own[:, 0], dtype=torch.bool))) + level
        for own, level in zip(encoded, self.level_encoding.weight, strict=True)
    ]
    tokens = [as_tokens(conv(own)) for conv, own in zip(self.input_convs, encoded, strict=True)]
    ratios = maps[0].new_ones(maps[0].shape[0], count, 2)
    points = models.layers.DeformableDetrTransformerEncoder.get_encoder_reference_points(
        shapes, ratios, ratios.device
    )
    memory = self.encoder(
        query=torch.cat(tokens, 1),
        query_pos=torch.cat(positions, 1),
        key_padding_mask=None,
        spatial_shapes=shapes,
        reference_points=points,
        level_start_index=None,
        valid_ratios=ratios,
    )
    levels = memory.split([height * width for height, width in shapes], 1)
    outs = [
        own.transpose(1, 2).unflatten(2, size) for own, size in zip(levels, shapes, strict=True)
    ]
    for level in reversed(range(self.num_input_levels - count)):
        lateral = self.lateral_convs[level](maps[level])
        above = F.interpolate(outs[-1], size=lateral.shape[2:], mode='bilinear')
        outs.append(self.output_convs[level](lateral + above))
    return self.mask_feature(outs[-1]), outs[: self.num_outs]


_FORMS: list[tuple[type, str, Callable[..., Any]]] = [
    (AdaptivePadding, 'forward', _adaptive_padding),
    (PatchMerging, 'forward', _patch_merging),
    (ShiftWindowMSA, 'forward', _shifted_windows),
    (models.DETR, 'pre_transformer', _detr_inputs),
    (models.DeformableDETR, 'pre_transformer', _deformable_inputs),
    (models.DeformableDETR, 'gen_encoder_output_proposals', _encoder_proposals),
    (models.DINO, 'forward_decoder', _dino_decoder),
    (nn.MultiheadAttention, 'forward', _attention),
    (MultiScaleDeformableAttention, 'forward', _deformable_attention),
    (MSDeformAttnPixelDecoder, 'forward', _pixel_decoder),
]
