"""The instances and panoptic maps of MaskFormer and Mask2Former."""

from collections.abc import Sequence
from typing import Any

from mmdet.evaluation.functional import INSTANCE_OFFSET
from mmdet.models import MaskFormer, MaskFormerFusionHead, MaskFormerHead
from mmengine.structures import PixelData
from torch import Tensor

from ...errors import Unsupported
from ...ops.arguments import as_whole, check_threshold
from ...stages import Detections, QueryMaskSettings, panoptic_map, per_image, query_instances
from ..stage import check_stock_methods
from ..swap import mixin
from .settings import MMDetMixin, finished_masks, instances, options_of, resizing_of


@mixin('mmdet.maskformer_fusion')
class FusionMixin(MMDetMixin):
    replaces, stage, method = MaskFormerFusionHead, 'masks', 'predict'
    bypasses = 'panoptic_postprocess', 'instance_postprocess'
    test_cfg: Any

    def stage_settings(self: Any, cfg: Any) -> QueryMaskSettings:
        options = options_of(cfg)
        if options.get('semantic_on'):
            raise Unsupported('it has semantic_on, which MMDetection refuses too. Remove that.')
        return QueryMaskSettings(
            self.num_things_classes,
            limit=as_whole('max_per_image', options.get('max_per_image', 100)),
            score_threshold=check_threshold('object_mask_thr', options.get('object_mask_thr', 0.8)),
            min_share=check_threshold('iou_thr', options.get('iou_thr', 0.8)),
            only_own_pixels=bool(options.get('filter_low_score')),
            instance_offset=INSTANCE_OFFSET,
        )

    def predict(
        self,
        mask_cls_results: Tensor,
        mask_pred_results: Tensor,
        batch_data_samples: Sequence[Any],
        rescale: bool = False,
        input_size: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> list[dict[str, Any]]:
        """As stock's, but maps that are still to be upsampled come with an `input_size`."""
        outputs, samples = (mask_cls_results, mask_pred_results), batch_data_samples
        if (settings := self.settings_or_warning(self.test_cfg)) is None:
            return super().predict(*outputs, samples, rescale, **kwargs)  # type: ignore[misc]
        results = []
        for logits, maps, sample in zip(*outputs, samples, strict=False):
            result, frame = {}, (sample.metainfo, rescale, settings.masks, input_size)
            if self.test_cfg.get('panoptic_on', True):
                segments = panoptic_map(logits, maps, resizing_of(maps, *frame), settings)
                result['pan_results'] = PixelData(sem_seg=segments[None])
            if self.test_cfg.get('instance_on', False):
                found, own = self.padded((logits[None], maps[None]), None, settings)
                scores, labels, own = per_image(found.counts, found.scores, found.labels, own)[0]
                masks, boxes, factors = finished_masks(own, *frame)
                fields = dict(bboxes=boxes, labels=labels, scores=scores * factors, masks=masks)
                result['ins_results'] = instances(**fields)
            results.append(result)
        return results

    def padded(
        self, outputs: Sequence[Tensor], sizes: Any, settings: QueryMaskSettings, scales: Any = None
    ) -> tuple[Detections, Tensor]:
        """Turns the last decoder layer's class and mask logits into padded instances and theirs."""
        logits, maps = outputs
        return query_instances(logits, maps, settings)


@mixin('mmdet.maskformer')
class MaskFormerMixin(MMDetMixin):
    """Hands the fusion head small maps, where stock first upsamples those of all queries."""

    replaces, stage, method = MaskFormer, 'mask upsampling', 'predict'

    def stage_settings(self: Any, cfg: Any) -> QueryMaskSettings:
        check_stock_methods(self.panoptic_head, MaskFormerHead, ['predict'])
        fusion = self.panoptic_fusion_head
        if 'predict' in vars(fusion):
            raise Unsupported("its fusion head's predict was replaced, and expects large maps.")
        return FusionMixin.check_module(fusion, fusion.test_cfg)

    def predict(
        self: Any, batch_inputs: Tensor, batch_data_samples: Any, rescale: bool = True
    ) -> Any:
        head, fusion, samples = self.panoptic_head, self.panoptic_fusion_head, batch_data_samples
        if not isinstance(fusion, FusionMixin) or self.settings_or_warning(None) is None:
            return super().predict(batch_inputs, samples, rescale)  # type: ignore[misc]
        features = self.extract_feat(batch_inputs)
        if hasattr(head, 'last_outputs'):
            logits, maps = head.last_outputs(features, samples)
        else:
            logits, maps = (layers[-1] for layers in head(features, samples))
        size = samples[0].batch_input_shape[:2]
        results = fusion.predict(logits, maps, samples, rescale, size)
        return self.add_pred_to_datasample(samples, results)
