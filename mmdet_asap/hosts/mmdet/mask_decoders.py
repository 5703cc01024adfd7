"""MaskFormer's and Mask2Former's decoders, which predict from their last layer alone.

Stock makes full masks after every layer, as training needs them.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads import Mask2FormerHead, MaskFormerHead
from torch import Tensor

from ...errors import Unsupported
from ...layers.packing import has_hooks
from ...layers.tokens import as_tokens
from ..swap import mixin
from .settings import MMDetMixin

Maps = Sequence[Tensor]


@mixin('mmdet.maskformer_decoder')
class MaskFormerDecoderMixin(MMDetMixin):
    replaces: ClassVar[type] = MaskFormerHead
    stage, method = 'decoder', 'forward'

    def stage_settings(self: Any, cfg: None) -> bool:
        if any(map(has_hooks, (self, self.cls_embed, *self.mask_embed.modules()))):
            raise Unsupported("it has hooks, which expect every layer's outputs. Remove them.")
        return True

    def last_outputs(self: Any, maps: Maps, samples: Any) -> tuple[Tensor, Tensor]:
        """Returns (B, Q, C + 1) class logits, and (B, Q, h, w) mask logits."""
        options = dict(last_only=True) if self.settings_or_warning(None) else {}
        logits, masks = self(maps, samples, **options)  # `network` acts on this call
        return logits[-1], masks[-1]

    def forward(self: Any, x: Maps, batch_data_samples: Any, last_only: bool = False) -> Any:
        if not last_only:
            return super().forward(x, batch_data_samples)  # type: ignore[misc]
        queries, features = self._decode(x, batch_data_samples)
        return [self.cls_embed(queries)], [_masks(self.mask_embed(queries), features)]

    def _decode(self: Any, maps: Maps, samples: Any) -> tuple[Tensor, Tensor]:
        """Returns the last layer's queries, and the features that masks are made from."""
        metas = [sample.metainfo for sample in samples]
        padding = maps[-1].new_ones(len(maps[-1]), *metas[0]['batch_input_shape']).float()
        for own, meta in zip(padding, metas, strict=False):
            own[: meta['img_shape'][0], : meta['img_shape'][1]] = 0
        padding = F.interpolate(padding[None], maps[-1].shape[2:])[0].bool()
        features, memory = self.pixel_decoder(maps, metas)
        memory = as_tokens(self.decoder_input_proj(memory))
        positions = self.query_embed.weight.repeat(len(memory), 1, 1)
        layers = self.transformer_decoder(
            query=torch.zeros_like(positions),
            key=memory,
            value=memory,
            query_pos=positions,
            key_pos=as_tokens(self.decoder_pe(padding)),
            key_padding_mask=padding.flatten(1),
        )
        return layers[-1], features


@mixin('mmdet.mask2former_decoder')
class Mask2FormerDecoderMixin(MaskFormerDecoderMixin):
    replaces = Mask2FormerHead
    bypasses = ('_forward_head',)

    def _decode(self: Any, maps: Maps, samples: Any) -> tuple[Tensor, Tensor]:
        features, memories = self.pixel_decoder(maps)
        batch, decoder, levels = features.shape[0], self.transformer_decoder, []
        for level in range(self.num_transformer_feat_level):
            memory, size = memories[level], memories[level].shape[2:]
            keys = (
                as_tokens(self.decoder_input_projs[level](memory)) + self.level_embed.weight[level]
            )
            padding = memory.new_zeros(batch, *size, dtype=torch.bool)
            # A mask is linear in the features, so they are resized once, and not each mask.
            resized = F.interpolate(features, size, mode='bilinear', align_corners=False)
            levels.append((keys, as_tokens(self.decoder_positional_encoding(padding)), resized))
        queries = self.query_feat.weight.repeat(batch, 1, 1)
        positions = self.query_embed.weight.repeat(batch, 1, 1)
        for number in range(self.num_transformer_decoder_layers):
            keys, key_positions, resized = levels[number % len(levels)]
            outside = _masks(self.mask_embed(decoder.post_norm(queries)), resized).flatten(2) < 0
            outside = outside & ~outside.all(2, keepdim=True)  # an empty mask hides nothing
            queries = decoder.layers[number](
                query=queries,
                key=keys,
                value=keys,
                query_pos=positions,
                key_pos=key_positions,
                cross_attn_mask=outside[:, None].expand(-1, self.num_heads, -1, -1).flatten(0, 1),
            )
        return decoder.post_norm(queries), features


def _masks(embeddings: Tensor, features: Tensor) -> Tensor:
    return (embeddings @ features.flatten(2)).unflatten(2, features.shape[2:])
