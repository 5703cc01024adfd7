"""Builds a config's exporter, and runs its files beside its model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from mmengine import Config
from mmengine.registry import init_default_scope

import mmdet_asap
from mmdet_asap.export.check import predict
from mmdet_asap.export.exporter import Exporter
from mmdet_asap.files import StrPath
from mmdet_asap.measure import configs, detectors
from mmdet_asap.measure.scoring import Detections, GroundTruth
from mmdet_asap.measure.subjects import Subject, detections, take_turns
from mmdet_asap.measure.timing import Call
from mmdet_asap.predict.exported import open_file
from mmdet_asap.predict.pictures import read_picture
from mmdet_asap.predict.resizing import Pair

_CPU = torch.device('cpu')


def build_exporter(cfg: Config, size: Pair | None = None, exact_nms: bool = False) -> Exporter:
    """Builds the config's detector for export. It loads no weights."""
    init_default_scope(cfg.get('default_scope') or 'mmdet')
    cfg = configs.without(cfg, 'network')
    cfg = configs.with_exact_nms(cfg) if exact_nms else cfg
    return Exporter(mmdet_asap.accelerate(detectors.build(cfg, {}, _CPU)), cfg, size)


def compare(
    exporter: Exporter,
    path: StrPath,
    runtimes: Sequence[str],
    pictures: Sequence[StrPath],
    truth: GroundTruth | None = None,
) -> list[Subject]:
    """Runs the fp32 model, and then the file on each runtime, on pictures resized alike."""
    calls: dict[str, Any] = dict(
        model=partial(predict, exporter.graph.model, exporter.metadata.resize)
    )
    for name in runtimes:
        calls[name] = open_file(path, name, None if name == 'torch' else torch.get_num_threads())
    subjects: list[Subject] = [_Call(*item, pictures, truth) for item in calls.items()]
    for index in (0, *range(len(pictures))):  # The first run warms up, and is overwritten.
        take_turns(subjects, index)
    return subjects


class _Call(Subject):
    def __init__(self, name: str, call: Callable, pictures: Sequence[StrPath], truth: Any) -> None:
        super().__init__(name, call, _CPU)
        self.pictures, self.truth = pictures, truth

    def load(self, index: int) -> Call:
        return partial(self.model, [read_picture(self.pictures[index])])

    def read(self, output: Any) -> Detections:
        boxes, scores, labels, masks = output[0]
        return detections(boxes, scores, labels, None if masks is None else torch.from_numpy(masks))
