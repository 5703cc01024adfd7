"""FCNMaskHead's full-size masks."""

from typing import Any

import torch
from mmdet.models import FCNMaskHead
from torch import Tensor

from ...errors import InputError
from ...ops.arguments import check_fraction
from ...stages import MaskSettings, final_masks
from .mixin import StageMixin, options_of, warn_of_stock


class MaskHeadMixin(StageMixin):
    replaces = FCNMaskHead
    bypasses = ()

    def stage_settings(self: Any, cfg: Any) -> MaskSettings:
        threshold = 0.5 if cfg is None else options_of(cfg).get('mask_thr_binary', 0.5)
        return MaskSettings(check_fraction('mask_thr_binary', threshold), self.class_agnostic)

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict[str, Any],
        rcnn_test_cfg: Any,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Tensor:
        settings = self.settings_or_warning(rcnn_test_cfg) if bboxes.is_cpu else None
        if settings is not None:
            x, y = bboxes.new_tensor(img_meta['scale_factor'][:2]).tolist()
            height, width = img_meta['ori_shape'][:2]
            boxes = bboxes / bboxes.new_tensor([x, y, x, y]) if rescale else bboxes
            size = (height, width) if rescale else (round(height * y), round(width * x))
            try:
                maps = torch.as_tensor(mask_preds)
                masks = final_masks(maps, boxes, labels, size, settings, not activate_map)
            except InputError as error:
                warn_of_stock(error)
            else:
                bboxes.copy_(boxes)  # this is where MMDetection rescales a mask model's boxes
                return masks
        arguments = mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map
        return super()._predict_by_feat_single(*arguments)  # type: ignore[misc]
