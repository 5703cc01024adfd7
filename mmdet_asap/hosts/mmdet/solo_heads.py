"""The detections and masks of SOLO, decoupled SOLO and SOLOv2."""

from functools import partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from mmdet.models.dense_heads import DecoupledSOLOHead, SOLOHead, SOLOV2Head
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...errors import Unsupported
from ...layers.packing import has_hooks
from ...layers.tensors import autocast, map_floats
from ...ops.arguments import as_limit
from ...stages import Detections, SOLOSettings, WholeMaskSettings, per_image, solo_detections
from ...stages.results import rows_of
from ..stage import check_skipped_module
from ..swap import mixin
from .dense_heads import Maps
from .settings import Metas, MMDetMixin, finished_masks, instances, options_of, required

Padded = tuple[Detections, Tensor]


class _SOLOMixin(MMDetMixin):
    """Each `padded` turns what `forward` returns into padded detections and their probabilities."""

    stage = 'detections and masks'
    bypasses: ClassVar[tuple[str, ...]] = ('_predict_by_feat_single',)
    test_cfg: Any

    def stage_settings(self: Any, cfg: Any) -> SOLOSettings:
        number = partial(required, cfg)
        if (kernel := options_of(cfg).get('kernel')) not in ('gaussian', 'linear'):
            raise Unsupported(f"its kernel is {kernel!r}: set it to 'gaussian' or 'linear'.")
        candidates, limit = (
            max(as_limit(key, number(key)), 0) for key in ('nms_pre', 'max_per_img')
        )
        return SOLOSettings(
            WholeMaskSettings(number('mask_thr'), getattr(self, 'mask_stride', 4)),
            min_areas=tuple(self.strides),
            score_threshold=number('score_thr'),
            candidates=candidates or None,
            kernel=kernel,
            sigma=number('sigma'),
            final_threshold=number('filter_thr'),
            limit=limit or None,
        )

    def _results(
        self: Any, outputs: Any, metas: Metas, settings: SOLOSettings
    ) -> list[InstanceData]:
        results = []
        for image, meta in enumerate(metas):  # one by one, as each has its own number of candidates
            own = map_floats(lambda x, at=image: x[at : at + 1].detach().float(), outputs)  # type: ignore[misc]
            with torch.no_grad(), autocast(own[1][0].device, None):
                found, maps = self.padded(own, None, settings)
            boxes, scores, labels, maps = per_image(found.counts, *found[:3], maps)[0]
            if len(maps):
                masks = finished_masks(maps, meta, True, settings.masks).masks
            else:  # stock's are floats then
                masks, labels = maps.new_zeros(0, *meta['ori_shape'][:2]), labels.float()
            results.append(instances(bboxes=boxes, scores=scores, labels=labels, masks=masks))
        return results


@mixin('mmdet.solo_v2')
class SOLOv2Mixin(_SOLOMixin):
    replaces = SOLOV2Head

    def stage_settings(self: Any, cfg: Any) -> SOLOSettings:
        if self.dynamic_conv_size != 1:
            raise Unsupported(f'its dynamic_conv_size is {self.dynamic_conv_size}, and ours is 1.')
        return _SOLOMixin.stage_settings(self, cfg)

    def predict_by_feat(
        self,
        mlvl_kernel_preds: Maps,
        mlvl_cls_scores: Maps,
        mask_feats: Tensor,
        batch_img_metas: Metas,
        **kwargs: Any,
    ) -> list[InstanceData]:
        outputs = mlvl_kernel_preds, mlvl_cls_scores, mask_feats
        if (settings := self.settings_or_warning(self.test_cfg)) is None:
            return super().predict_by_feat(*outputs, batch_img_metas, **kwargs)  # type: ignore[misc]
        return self._results(outputs, batch_img_metas, settings)

    def padded(
        self, outputs: Any, sizes: Any, settings: SOLOSettings, scales: Any = None
    ) -> Padded:
        kernel_maps, logits, features = outputs
        kernels = torch.cat([level.flatten(2).mT for level in kernel_maps], 1).float()
        size, features = features.shape[2:], features.flatten(2).float()

        def maps_of(cells: Tensor) -> Tensor:
            return (rows_of(kernels, cells) @ features).sigmoid_().unflatten(2, size)

        return solo_detections(list(map(_peaks, logits)), maps_of, size, settings)


@mixin('mmdet.decoupled_solo')
class DecoupledSOLOMixin(_SOLOMixin):
    replaces = DecoupledSOLOHead

    def predict_by_feat(
        self,
        mlvl_mask_preds_x: Maps,
        mlvl_mask_preds_y: Maps,
        mlvl_cls_scores: Maps,
        batch_img_metas: Metas,
        **kwargs: Any,
    ) -> list[InstanceData]:
        outputs = mlvl_mask_preds_x, mlvl_mask_preds_y, mlvl_cls_scores
        if (settings := self.settings_or_warning(self.test_cfg)) is None:
            return super().predict_by_feat(*outputs, batch_img_metas, **kwargs)  # type: ignore[misc]
        return self._results(outputs, batch_img_metas, settings)

    def padded(
        self: Any, outputs: Any, sizes: Any, settings: SOLOSettings, scales: Any = None
    ) -> Padded:
        across, down = (torch.cat(list(maps), 1) for maps in outputs[:2])
        xs, ys = [], []  # for each cell, the map of its column and that of its row
        for first, side in zip(accumulate(self.num_grids, initial=0), self.num_grids, strict=False):
            cells = torch.arange(side * side, device=across.device)
            xs.append(first + cells % side)
            ys.append(first + cells // side)
        columns, rows = torch.cat(xs), torch.cat(ys)

        def maps_of(cells: Tensor) -> Tensor:
            return rows_of(across, columns[cells]) * rows_of(down, rows[cells])

        return solo_detections(outputs[2], maps_of, across.shape[2:], settings)


@mixin('mmdet.solo')
class SOLOMixin(_SOLOMixin):
    """Stock's `forward` makes the map of every cell, which is 1 GB. Ours stops a layer before."""

    replaces, method = SOLOHead, 'predict'
    bypasses = 'forward', 'predict_by_feat', '_predict_by_feat_single'

    def stage_settings(self: Any, cfg: Any) -> SOLOSettings:
        if has_hooks(self):
            raise Unsupported('it has hooks, which expect the map of every cell. Remove them.')
        for layer in self.conv_mask_list:
            check_skipped_module(layer, nn.Conv2d)
        return _SOLOMixin.stage_settings(self, cfg)

    def forward(self: Any, x: Maps, makes_maps: bool = True) -> Any:
        """Without `makes_maps`, returns each level's mask features and class logits."""
        if not makes_maps:
            # In training mode, the head's own code leaves what its last layers give as it is.
            skipped = dict(training=True, conv_mask_list=[nn.Identity()] * self.num_levels)
            view = object.__new__(type(self))
            vars(view).update(vars(self), **skipped)
            return SOLOHead.forward(view, x)
        return super().forward(x)  # type: ignore[misc]

    def predict(self: Any, x: Maps, batch_data_samples: Any, *args: Any, **kwargs: Any) -> Any:
        settings = None if self.training else self.settings_or_warning(self.test_cfg)
        if settings is None:
            return super().predict(x, batch_data_samples, *args, **kwargs)  # type: ignore[misc]
        metas = [sample.metainfo for sample in batch_data_samples]
        return self._results(self(x, makes_maps=False), metas, settings)

    def padded(
        self: Any, outputs: Any, sizes: Any, settings: SOLOSettings, scales: Any = None
    ) -> Padded:
        features, logits = outputs
        size = features[0].shape[2:]

        def maps_of(cells: Tensor) -> Tensor:
            maps = features[0].new_zeros(cells.numel(), *size)
            for level, layer in zip(features, self.conv_mask_list, strict=True):
                is_inside = (cells >= 0) & (cells < layer.out_channels)
                columns = is_inside.any(0).nonzero()[:, 0]
                own = cells[:, columns].clamp(0, layer.out_channels - 1)
                x = layer.weight.flatten(1)[own].float() @ level.flatten(2)
                x = x.add_(layer.bias[own][..., None]).sigmoid_()
                x = x.flatten(0, 1)[is_inside[:, columns].flatten()]
                x = F.interpolate(x.unflatten(1, (1, *level.shape[2:])), size, mode='bilinear')
                maps[is_inside.flatten().nonzero()[:, 0]] = x[:, 0]
                cells = cells - layer.out_channels
            return maps.unflatten(0, cells.shape)

        return solo_detections(list(map(_peaks, logits)), maps_of, size, settings)


def _peaks(logits: Tensor) -> Tensor:
    """The scores, with 0 for each that a cell to its left, above it or between those beats."""
    scores = logits.float().sigmoid()
    best = scores.maximum(F.pad(scores, (1, 0))[..., :-1])
    best = best.maximum(F.pad(best, (0, 0, 1, 0))[..., :-1, :])
    return torch.where(scores == best, scores, 0.0)
