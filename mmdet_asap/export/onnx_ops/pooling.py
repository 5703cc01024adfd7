"""RoIAlign over a pyramid, as one operator a level."""

from typing import Any

from .tensors import INT64, Value, floats, length, longs, op, part

_OUTSIDE_THE_MAP = -4, -4, -3, -3  # in cells


def roi_align(maps: Any, rois: Any, *rest: Any) -> Value:
    strides, height, width, sampling_ratio, aligned, finest_scale = rest[:6]
    images, boxes = op.Cast(op.Gather(rois, longs(0), axis=1), to=INT64), part(rois, 1, 5)

    def pool(level: int, own_boxes: Value, own_images: Value) -> Value:
        if aligned and sampling_ratio <= 0:
            own_boxes = _without_empty_rois(own_boxes, strides[level])
        return op.RoiAlign(
            maps[level],
            own_boxes,
            own_images,
            coordinate_transformation_mode='half_pixel' if aligned else 'output_half_pixel',
            output_height=height,
            output_width=width,
            sampling_ratio=max(sampling_ratio, 0),
            spatial_scale=1 / strides[level],
        )

    if len(maps) == 1:
        return pool(0, boxes, images)
    area = op.ReduceProd(op.Sub(part(boxes, 2, 4), part(boxes, 0, 2)), [1])
    size = op.Add(op.Div(op.Sqrt(op.Relu(area)), floats(finest_scale)), floats(1e-6))
    reached = op.GreaterOrEqual(size, floats([2**level for level in range(1, len(maps))]))
    levels = op.ReduceSum(op.Cast(reached, to=INT64), [1], keepdims=0)
    members = [op.Squeeze(op.NonZero(op.Equal(levels, longs(i))), [0]) for i in range(len(maps))]
    pooled = [
        pool(level, op.Gather(boxes, own), op.Gather(images, own))
        for level, own in enumerate(members)
    ]
    numbers = op.Range(longs(0), op.Squeeze(length(rois, 0)), longs(1))
    places = op.ScatterElements(numbers, op.Concat(*members, axis=0), numbers)
    return op.Gather(op.Concat(*pooled, axis=0), places)


def _without_empty_rois(boxes: Value, stride: float) -> Value:
    """Moves the RoIs that have no area outside the map, where they pool to 0 as in mmcv.

    They would get no samples, and OpenVINO gives NaN for the mean of none.
    """
    cells = op.Sub(op.Mul(boxes, floats(1 / stride)), floats(0.5))
    shorter_side = op.ReduceMin(op.Sub(part(cells, 2, 4), part(cells, 0, 2)), [1])
    outside = floats([stride * corner for corner in _OUTSIDE_THE_MAP])
    return op.Where(op.Greater(shorter_side, floats(0)), boxes, outside)
