"""GeneralizedRCNN's full-size masks."""

from typing import Any

from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Instances, ROIMasks

from ...stages import MaskSettings, final_masks
from ..inference import InferenceMixin
from .boxes import HOST


class MasksMixin(InferenceMixin):
    host, replaces, stage, method = HOST, GeneralizedRCNN, 'masks', 'inference'
    bypasses = ('_postprocess',)

    def stage_settings(self: Any, cfg: None) -> MaskSettings:
        return MaskSettings(class_agnostic=True)  # the head has chosen each box's channel

    def inference(
        self: Any,
        batched_inputs: list[dict[str, Any]],
        detected_instances: list[Instances] | None = None,
        do_postprocess: bool = True,
    ) -> Any:
        pastes = do_postprocess and self.device.type == 'cpu'
        settings = self.inference_settings() if pastes else None
        arguments = batched_inputs, detected_instances, do_postprocess and settings is None
        results = super().inference(*arguments)  # type: ignore[misc]
        if settings is None:
            return results
        pairs = zip(results, batched_inputs, strict=True)
        return [{'instances': _full_size(*pair, settings)} for pair in pairs]


def _full_size(found: Instances, given: dict[str, Any], settings: MaskSettings) -> Instances:
    size = given.get('height', found.image_size[0]), given.get('width', found.image_size[1])
    if not found.has('pred_masks'):
        return detector_postprocess(found, *size)
    fields = dict(found.get_fields())
    small = fields.pop('pred_masks')
    maps = small.tensor[:, None] if isinstance(small, ROIMasks) else small
    # Under another name the masks stay small, while the rows of empty boxes are dropped.
    result = detector_postprocess(Instances(found.image_size, **fields, small_masks=maps), *size)
    maps, boxes = result.get_fields().pop('small_masks'), result.pred_boxes.tensor.detach()
    result.pred_masks = final_masks(maps, boxes, result.pred_classes, size, settings, False)
    return result
