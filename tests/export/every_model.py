"""Exports each kind of model in both formats. Too slow for `make test`: run it by name."""

import copy
import sys
from importlib.util import find_spec

import pytest

from mmdet_asap.analysis.nms.dense_heads import HEADS
from mmdet_asap.export import load, writing
from mmdet_asap.export.metadata import Metadata
from mmdet_asap.export.pipeline import resize_rule
from mmdet_asap.export.runtimes import RUNTIMES
from tests.export import models
from tests.hosts.small_models import config


@pytest.mark.parametrize('name', [*HEADS, 'masks', *models.RESCORERS])
def test_each_runtime_gives_the_models_results(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, 'openvino_telemetry', None)
    if name in models.RESCORERS:
        cfg = models.add_rescorer(copy.deepcopy(config('retinanet')), name, tmp_path / 'r.pth')
        cfg.model.test_cfg.score_thr = 0.2
    else:
        cfg = models.dense(name) if name in HEADS else models.with_masks('greedy_faster_rcnn')
    graph = models.graph_of(cfg)
    masks = graph.heads.masks
    metadata = Metadata([], resize_rule(cfg, 32, None), masks and masks.threshold)
    program = writing.trace(graph, metadata.resize)
    for runtime, suffix in RUNTIMES.items():
        if not (path := tmp_path / f'model{suffix}').exists():
            writing.write(program, graph, metadata, path)
        if find_spec(runtime):
            models.assert_same(load(path, runtime), cfg, graph.model, models.scenes())
