"""Normalises and pads images inside the batch's own tensor, where stock makes six on the way."""

from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine.model import ImgDataPreprocessor
from torch import Tensor


class _InPlace(ImgDataPreprocessor):
    def forward(self, data: Any, training: bool = False) -> Any:
        images = data['inputs']
        if training or not (
            self._enable_normalize
            and self.device.type == 'cpu'
            and (self.mean.dtype, len(self.mean)) == (torch.float32, 3)
            and isinstance(images, list | tuple)
            and {(*image.shape[:-2], image.requires_grad) for image in images} == {(3, False)}
        ):
            return super().forward(data, training)
        data = self.cast_data(data)
        return {'data_samples': None, **data, 'inputs': self._batch(data['inputs'])}

    def _batch(self, images: list[Tensor]) -> Tensor:
        longest = (max(image.shape[axis] for image in images) for axis in (1, 2))
        size = [side + -side % self.pad_size_divisor for side in longest]
        batch = torch.empty(len(images), 3, *size, dtype=torch.float32)
        for planes, image in zip(batch, images, strict=True):
            height, width = image.shape[1:]
            planes[:, height:] = planes[:, :height, width:] = self.pad_value
            for channel, plane in enumerate(planes[:, :height, :width]):
                plane.copy_(image[2 - channel if self._channel_conversion else channel])
                plane.sub_(self.mean[channel]).div_(self.std[channel])
        return batch


class InPlacePreprocessor(DetDataPreprocessor, _InPlace):
    """This order of bases leads DetDataPreprocessor's `super().forward` to `_InPlace`."""
