"""The transformers of the DETR family and Mask2Former, in forms that trace for any size and batch.

In place of the samples, `pre_transformer` gets the (B, H, W) padding mask. `spatial_shapes` is a
list of each level's (height, width), and not a tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmcv.ops import MultiScaleDeformableAttention
from mmdet import models
from mmdet.models.layers import MSDeformAttnPixelDecoder
from torch import Tensor, nn

from ..hosts.mmdet.attention import attend
from ..layers.tokens import as_tokens

Shapes = Sequence[tuple[int, int]]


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


FORMS: list[tuple[type, str, Callable[..., Any]]] = [
    (models.DETR, 'pre_transformer', _detr_inputs),
    (models.DeformableDETR, 'pre_transformer', _deformable_inputs),
    (models.DeformableDETR, 'gen_encoder_output_proposals', _encoder_proposals),
    (models.DINO, 'forward_decoder', _dino_decoder),
    (nn.MultiheadAttention, 'forward', _attention),
    (MultiScaleDeformableAttention, 'forward', _deformable_attention),
    (MSDeformAttnPixelDecoder, 'forward', _pixel_decoder),
]
