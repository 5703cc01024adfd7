"""Decides whether an fp32 file gives the results of the model that it was made from."""

from typing import Any

import numpy as np
import torch
from mmdet.models import DETRHead, MaskFormerHead, SOLOV2Head
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from ..errors import InputError
from ..predict.exported import ExportedDetector
from ..predict.found import Found
from ..predict.masks import fit_masks
from ..predict.metadata import HEAD_OUTPUT, brief
from ..predict.pt2 import call
from ..predict.resizing import ResizeRule, resize
from .writing import on_head_outputs

# What rounding may change: shares of a map's range, a picture's longer side, 1, and a mask's area.
_MAP_ERROR, _BOX_ERROR, _SCORE_ERROR, _MASK_ERROR = 1e-3, 2e-4, 1e-3, 0.01
_LEAST_SAME = 0.99  # of the detections. Among thousands, some IoU always lies on its threshold.
# Mask2Former's attention and boxes follow thresholded masks, whose pixels rounding can tip.
_LEAST_SAME_IF_SCORED = 0.9
_UPRIGHT_SIZES = (450, 170), (900, 340), (225, 85)  # one batch, unlike the traced one
_NOISE_LEVELS = 1, 2, 4  # one for each attempt
_RANKING_NOISE = 1000
_SOLO_CANDIDATES = 20  # on each level


def rows_of(found: Found) -> np.ndarray:
    """(K, 6) boxes, scores and labels."""
    return np.column_stack(found[:3]).astype(np.float32)


def find_difference(model: Any, detector: ExportedDetector, picture: np.ndarray) -> str | None:
    """Says how a file differs from its model, or returns None if it does not.

    They run on `picture`, and on a batch of another size on which both are made to find objects.
    Rounding can tip a near-tie, so detections must differ on three draws of noise to count.
    """
    random, masks = np.random.default_rng(0), detector.metadata.whole_masks
    least = _LEAST_SAME_IF_SCORED if masks and masks.scored else _LEAST_SAME
    batch = [resize(picture, size) for size in _UPRIGHT_SIZES[: detector.metadata.batch_size]]
    for pictures, force_objects in (([picture], False), (batch, True)):
        for level in _NOISE_LEVELS:
            # In a flat region of a picture, all scores would tie.
            noisy = [own ^ random.integers(0, 32, own.shape, np.uint8) for own in pictures]
            noise = _LogitNoise(random, level if force_objects else 0.01, force_objects)
            with on_head_outputs(model, noise):
                expected = predict(model, detector.metadata.resize, noisy)
            try:
                outputs, raw = _run_with_offsets(detector, noisy, noise.offsets)
            except Exception as error:  # The runtimes' errors have no common base.
                return f'it fails on a batch of {len(pictures)} ({brief(error)})'
            if not all(_is_close(raw[number], own) for number, own in noise.maps.items()):
                return f"its raw maps differ from the model's, on a batch of {len(pictures)}"
            counts = [
                _count_same(detector.found(outputs, row, own.shape[:2]), expected[row], own)
                for row, own in enumerate(noisy)
            ]
            total, same = np.sum(counts, axis=0)
            if same >= least * total and (total or not force_objects):
                break
        if same < least * total:
            return f"{total - same} of {total} detections differ from the model's"
    return None


class _LogitNoise:
    """Adds noise to a model's logits, and records it so that the file can be given the same.

    Faint noise breaks ties. With `centre`, the logits also move to around 0, where many pass any
    usual threshold and masks are neither empty nor full.
    """

    def __init__(self, random: np.random.Generator, level: float, centre: bool) -> None:
        self.random, self.level, self.centre = random, level, centre
        self.offsets: list[np.ndarray] = []  # one for each of the heads' raw outputs
        self.maps: dict[int, np.ndarray] = {}  # those of the dense head or RPN, before the noise

    def __call__(self, output: Tensor, head: Any, place: int) -> Tensor:
        if output.isnan().any():
            raise InputError(f"The model's {type(head).__name__} gives NaN. Check its weights.")
        ranks_queries = isinstance(head, nn.Linear)
        if ranks_queries or isinstance(head, BaseDenseHead | SOLOV2Head):
            self.maps[len(self.offsets)] = output.numpy()
        # All images or RoIs share an offset, since the file pads the RoIs and the model does not.
        # So do a decoder's layers, of which the model may score only the last.
        rows = output[-1] if isinstance(head, DETRHead) else output
        offset = np.zeros(rows.shape[1:], np.float32)
        if ranks_queries:  # If rounding swapped two of the chosen cells, every query would change.
            offset += _RANKING_NOISE * self.random.standard_normal(offset.shape, np.float32)
        elif isinstance(head, MaskFormerHead):
            pass  # These are features, and no logits.
        elif place != 1 or isinstance(head, SOLOV2Head):  # Other heads have their boxes there.
            offset += self.level * self.random.standard_normal(offset.shape, np.float32)
            offset -= rows.mean(0).numpy() if self.centre and len(rows) else 0
            if place == 1 and self.centre:  # SOLOv2 makes a mask for each logit that passes.
                offset -= 20 * (self.random.random(offset.shape) > _SOLO_CANDIDATES / offset.size)
        self.offsets.append(offset)
        return output + torch.from_numpy(offset)


def _run_with_offsets(
    detector: ExportedDetector, pictures: list[np.ndarray], offsets: list[np.ndarray]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Runs a copy of a file's graph that adds `offsets` to the heads' raw outputs.

    Returns the graph's outputs, and those raw outputs as they were before.
    """
    named = {HEAD_OUTPUT.format(number): offset for number, offset in enumerate(offsets)}
    inputs = detector.inputs(pictures)
    if detector.path.lower().endswith('.onnx'):
        outputs = _run_onnx(detector.path, inputs, named)
    else:
        outputs = _run_pt2(detector.runtime.module, inputs, named)  # type: ignore[attr-defined]
    return outputs[: len(outputs) - len(named)], outputs[len(outputs) - len(named) :]


def _run_pt2(module: Any, inputs: list[np.ndarray], offsets: dict[str, np.ndarray]) -> list[Any]:
    raw = {}

    class Interpreter(torch.fx.Interpreter):
        def run_node(self, node: torch.fx.Node) -> Any:
            if node.name not in offsets:
                return super().run_node(node)
            raw[node.name] = super().run_node(node)
            return raw[node.name] + torch.from_numpy(offsets[node.name])

    return [*call(Interpreter(module).run, inputs), *(raw[name].numpy() for name in offsets)]


def _run_onnx(path: str, inputs: list[np.ndarray], offsets: dict[str, np.ndarray]) -> list[Any]:
    import onnx
    import onnxruntime

    model = onnx.load(path)
    for node in model.graph.node:
        node.output[:] = [f'{name}_raw' if name in offsets else name for name in node.output]
    for name, offset in offsets.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(offset, f'{name}_offset'))
        add = onnx.helper.make_node('Add', [f'{name}_raw', f'{name}_offset'], [name])
        model.graph.node.append(add)
        model.graph.output.add(name=f'{name}_raw')
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # It would also print the error that it raises.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(
        None, {own.name: x for own, x in zip(model.graph.input, inputs, strict=True)}
    )


@torch.no_grad()
def predict(model: Any, rule: ResizeRule, pictures: list[np.ndarray]) -> list[Found]:
    """The model's detections in pictures that the file's rule has resized, to one shape."""
    planes, samples = [], []
    for picture in pictures:
        pixels, (height, width), scale = rule.apply(picture)
        planes.append(torch.from_numpy(pixels[:height, :width]).permute(2, 0, 1).contiguous())
        meta = dict(img_shape=(height, width), ori_shape=picture.shape[:2], scale_factor=scale)
        samples.append(DetDataSample(metainfo=meta))
    data = model.data_preprocessor(dict(inputs=planes, data_samples=samples))
    # A fixed size can exceed the model's own padding.
    below, right = np.subtract(pixels.shape[:2], data['inputs'].shape[2:]).tolist()
    value = model.data_preprocessor.pad_value
    inputs = torch.nn.functional.pad(data['inputs'], (0, right, 0, below), value=value)
    for sample in samples:
        sample.set_metainfo(dict(batch_input_shape=pixels.shape[:2]))
    results = [own.pred_instances.numpy() for own in model(inputs, samples, mode='predict')]
    return [
        Found(
            own.bboxes,
            own.scores,
            own.labels,
            fit_masks(own.masks, picture.shape[:2]) if 'masks' in own else None,
        )
        for own, picture in zip(results, pictures, strict=True)
    ]


def _is_close(maps: np.ndarray, expected: np.ndarray) -> bool:
    if maps.shape != expected.shape:
        return False
    tolerance = _MAP_ERROR * np.ptp(np.where(np.isfinite(expected), expected, 0))
    return np.allclose(maps, expected, rtol=1e-4, atol=tolerance + 1e-6)


def _count_same(found: Found, expected: Found, picture: np.ndarray) -> tuple[int, int]:
    """The length of the longer result, and how many detections the two share, in any order."""
    tolerances = [_BOX_ERROR * max(picture.shape[:2])] * 4 + [_SCORE_ERROR, 0]
    others, is_free = rows_of(expected), np.ones(len(expected.scores), bool)
    for place, row in enumerate(rows_of(found)):
        for twin in np.flatnonzero(is_free & (np.abs(others - row) <= tolerances).all(1)):
            if found.masks is None or _is_same_mask(found.masks[place], expected.masks[twin]):  # type: ignore[index]
                is_free[twin] = False
                break
    return max(len(found.scores), len(others)), int(np.count_nonzero(~is_free))


def _is_same_mask(mask: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.count_nonzero(mask != expected) <= 1 + _MASK_ERROR * np.count_nonzero(expected))
