"""The benchmark's cases for dense heads, at their stock sizes and test configs.

A head that has no checkpoint gets RetinaNet's recorded scores and boxes, resampled to its own grid
and coded its own way, so that its candidates are as many and as crowded.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mmdet
import torch
from mmdet.models.dense_heads import GFLHead, RetinaHead, SSDHead, TOODHead, YOLOXHead
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_xyxy_to_cxcywh
from mmengine import Config, DefaultScope
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mmdet_asap.engine.models import mend_ssd
from mmdet_asap.hosts.mmdet.dense_heads import DenseHeadMixin
from mmdet_asap.hosts.mmdet.table import accelerate_stages
from mmdet_asap.measure.nms.bench import Bench, part
from mmdet_asap.measure.nms.cases import Case, calls, one_read, seeded
from mmdet_asap.measure.nms.stages import boxes_and_labels

Maps = list[list[Tensor]]  # class, box and any factor maps, for each level
Inputs = Sequence[tuple[Maps, Any]]  # for each image, with its metadata


class Stock(NamedTuple):
    config: str
    size: tuple[int, int] | None = None  # None: the recorded one
    sides: Sequence[int] = ()  # of its maps, if they are not the size over the strides


HEADS = {
    'RetinaNet': Stock('retinanet/retinanet_r50_fpn_1x_coco.py'),
    'FCOS': Stock('fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py'),
    'ATSS': Stock('atss/atss_r50_fpn_1x_coco.py'),
    'GFL': Stock('gfl/gfl_r50_fpn_1x_coco.py'),
    'RTMDet': Stock('rtmdet/rtmdet_tiny_8xb32-300e_coco.py', (640, 640)),
    'YOLOX': Stock('yolox/yolox_s_8xb8-300e_coco.py', (640, 640)),
    'SSD': Stock('ssd/ssd300_coco.py', (300, 300), (38, 19, 10, 5, 3, 1)),
}
# Focal loss leaves half of all cells above YOLOX's threshold, which its own loss would not.
_OBJECTS, _SURE = 0.1, 2  # the share of its cells that pass, and each cell's best class logit
_TILES = 2, 5  # rows and columns, for ten times the size
_IMAGES = 4  # RetinaNet's tiled maps take 640 MB an image
_NOTE = (
    "Generated maps are the recorded RetinaNet's scores and boxes, resampled to the head's own "
    'grid and coded its own way. Candidates are the scores above score_thr. "10 times" lays ten '
    'copies of the maps side by side, and Growth is its time over that of one.'
)


@part(
    "Dense heads' predict_by_feat, and at ten times the size",
    'a dense head that `accelerate` takes over whole',
)
def heads(bench: Bench) -> Iterator[Case]:
    """Each recorded dense head, and after a RetinaNet the stock heads of other kinds."""
    recorded = {}
    for recording in bench.recordings:
        source, ours, images = (
            recording.stock.dense,
            recording.ours.dense,
            recording.images[:_IMAGES],
        )
        if isinstance(ours, DenseHeadMixin) and all('dense' in image for image in images):
            recorded[type(source)] = source, images
            inputs = [(image['dense'], image['meta']) for image in images]
            yield from _cases(f'{recording.subject.name}, recorded', source, ours, inputs)
    if RetinaHead not in recorded:
        return
    source, images = recorded[RetinaHead]
    bench.notes.append(_NOTE)
    for name, stock in HEADS.items():
        head = stock_head(name, source.num_classes).to(bench.device)
        if type(head) not in recorded:
            accelerate_stages(ours := copy.deepcopy(head))
            inputs = [_generated(head, stock, source, image) for image in images]
            yield from _cases(f'{name}, generated', head, ours, inputs)


def stock_head(name: str, classes: int) -> Any:
    model = Config.fromfile(Path(mmdet.__file__).parent / '.mim/configs' / HEADS[name].config).model
    with DefaultScope.overwrite_default_scope('mmdet'):
        head = MODELS.build({**model.bbox_head, 'num_classes': classes, 'test_cfg': model.test_cfg})
    mend_ssd(head)
    return head.eval()


def _cases(name: str, stock: Any, ours: Any, inputs: Inputs) -> Iterator[Case]:
    yield _case(name, {'stock': stock, 'ours': ours}, inputs)
    yield _case(f'{name}, 10 times', {'ours': ours}, list(map(_tiled, inputs)), enlarges=name)


def _case(name: str, heads: dict[str, Any], inputs: Inputs, **facts: Any) -> Case:
    def predict(head: Any, maps: Maps, meta: Any) -> Any:
        return head.predict_by_feat(*maps, batch_img_metas=[meta], rescale=True)

    rivals = calls({label: partial(predict, head) for label, head in heads.items()}, inputs)
    rivals |= one_read([maps[0] for maps, _ in inputs])
    candidates = sum(_passing(heads['ours'], maps) for maps, _ in inputs) // len(inputs)
    return Case(name, rivals, boxes_and_labels, dict(facts, candidates=candidates))


def _passing(head: Any, maps: Maps) -> int:
    """How many scores are above `score_thr`."""
    count = 0
    for number, level in enumerate(maps[0]):
        if not head.use_sigmoid_cls:
            scores = level.unflatten(1, (-1, head.cls_out_channels)).softmax(2)[:, :, :-1]
        elif isinstance(head, YOLOXHead):
            scores = level.amax(1, keepdim=True).sigmoid() * maps[2][number].sigmoid()
        else:
            scores = level if isinstance(head, TOODHead) else level.sigmoid()
        count += int((scores > head.test_cfg.get('score_thr', 0)).sum())
    return count


def _tiled(given: tuple[Maps, Any]) -> tuple[Maps, Any]:
    maps, meta = given
    size = [side * count for side, count in zip(meta['img_shape'], _TILES, strict=False)]
    return [[level.tile(_TILES) for level in kind] for kind in maps], {**meta, 'img_shape': size}


def _generated(head: Any, stock: Stock, source: Any, image: dict[str, Any]) -> tuple[Maps, Any]:
    """The maps in which `head` would say what `source` said."""
    logits, deltas = image['dense']
    generator, device = head.prior_generator, logits[0].device
    recorded = tuple(image['meta']['img_shape'][:2])
    size = stock.size or recorded
    grids = [(side, side) for side in stock.sides] or [
        (math.ceil(size[0] / y), math.ceil(size[1] / x)) for x, y in generator.strides
    ]
    anchors = source.prior_generator.grid_priors([x.shape[2:] for x in logits], device=device)
    zoom = logits[0].new_tensor([size[1] / recorded[1], size[0] / recorded[0]] * 2)
    levels = []
    for number, priors in enumerate(generator.grid_priors(grids, device=device)):
        own, grid = min(number, len(logits) - 1), grids[number]
        boxes = source.bbox_coder.decode(anchors[own], _rows(deltas[own], 4), recorded) * zoom
        both = torch.cat([_rows(logits[own], source.num_classes), boxes], 1)
        cells = interpolate(_as_map(both, logits[own].shape[2:]), grid)  # the nearest cell's
        cells = _rows(cells, cells.shape[1]).unflatten(1, (-1, both.shape[1]))
        best = cells[:, :, :-4].amax(2).topk(generator.num_base_priors[number]).indices
        chosen = cells.take_along_dim(best[:, :, None], 1).flatten(0, 1)  # its best anchors
        # Resampling repeats cells, and stock takes tied scores in no fixed order.
        jitter = 0.01 * torch.randn(len(chosen), 1, generator=seeded(number)).to(chosen)
        scores = chosen[:, :-4] + jitter
        outputs = _coded(head, scores, chosen[:, -4:], priors, generator.strides[number][0])
        levels.append([_as_map(rows, grid) for rows in outputs])
    maps = list(map(list, zip(*levels, strict=True)))
    if isinstance(head, YOLOXHead):
        edge = torch.cat([level.flatten() for level in maps[2]]).quantile(1 - _OBJECTS)
        least = head.test_cfg.score_thr * (1 + math.exp(-_SURE))
        maps[2] = [level - edge + math.log(least / (1 - least)) for level in maps[2]]
    return maps, {**image['meta'], 'img_shape': size}


def _coded(head: Any, logits: Tensor, boxes: Tensor, priors: Tensor, stride: int) -> list[Tensor]:
    """The head's outputs, with a row for each prior."""
    boxes = torch.cat([boxes[:, :2], boxes[:, 2:].maximum(boxes[:, :2] + 1)], 1)
    if isinstance(head, YOLOXHead):
        centres, sides = bbox_xyxy_to_cxcywh(boxes).split(2, 1)
        codes = torch.cat([(centres - priors) / stride, (sides / stride).log()], 1)
        best = logits.amax(1, keepdim=True)
        return [logits - best + _SURE, codes, best]
    encode: Callable[[Tensor, Tensor], Tensor] = head.bbox_coder.encode
    if isinstance(head, GFLHead):
        distances = encode(head.anchor_center(priors), boxes) / stride
        return [logits, -(distances[:, :, None] - head.integral.project).square().flatten(1)]
    if isinstance(head, SSDHead):  # against a background of 0, a softmax is near the sigmoid
        return [pad(logits, (0, 1)), encode(priors, boxes)]
    if hasattr(head, 'rtm_cls'):  # which is an ATSSHead without centerness
        return [logits, encode(priors, boxes)]
    centerness = torch.randn(len(priors), 1, generator=seeded(0)).to(logits)
    return [logits, encode(priors, boxes), centerness]


def _rows(maps: Tensor, width: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).reshape(-1, width)


def _as_map(rows: Tensor, grid: Sequence[int]) -> Tensor:
    return rows.reshape(1, *grid, -1).permute(0, 3, 1, 2).contiguous()
