"""GeneralizedRCNN's full-size masks."""

from typing import Any

from detectron2.modeling import GeneralizedRCNN, detector_postprocess
from detectron2.structures import Instances, ROIMasks

from ...stages import MaskSettings, final_masks
from ..conventions import InferenceMixin
from ..rle import wants_rle
from ..swap import mixin
from .boxes import HOST


@mixin('detectron2.masks')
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
        pastes = do_postprocess and (self.device.type == 'cpu' or wants_rle())
        settings = self.inference_settings() if pastes else None
        arguments = batched_inputs, detected_instances, do_postprocess and settings is None
        results = super().inference(*arguments)  # type: ignore[misc]
        if settings is None:
            return results
        pairs = zip(results, _output_sizes(self, batched_inputs), strict=True)
        return [{'instances': _full_size(*pair, settings)} for pair in pairs]


def _output_sizes(detector: Any, inputs: list[dict[str, Any]]) -> list[tuple[int, int]]:
    """The default is the network's input size. Given boxes or proposals may have another."""
    if all('height' in given and 'width' in given for given in inputs):
        return [(given['height'], given['width']) for given in inputs]
    pairs = zip(inputs, detector.preprocess_image(inputs).image_sizes, strict=True)
    return [(given.get('height', size[0]), given.get('width', size[1])) for given, size in pairs]


def _full_size(found: Instances, size: tuple[int, int], settings: MaskSettings) -> Instances:
    if not found.has('pred_masks'):
        return detector_postprocess(found, *size)
    fields = dict(found.get_fields())
    small = fields.pop('pred_masks')
    maps = small.tensor[:, None] if isinstance(small, ROIMasks) else small
    # Under another name the masks stay small, while the rows of empty boxes are dropped.
    result = detector_postprocess(Instances(found.image_size, **fields, small_masks=maps), *size)
    maps, boxes = result.get_fields().pop('small_masks'), result.pred_boxes.tensor.detach()
    labels = result.pred_classes
    result.pred_masks = final_masks(maps, boxes, labels, size, settings, False, wants_rle())
    return result
