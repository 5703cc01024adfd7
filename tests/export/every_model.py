"""Exports each kind of model in both formats. Too slow for `make test`: run it by name."""

import pytest

from mmdet_asap import Detector
from mmdet_asap.measure.nms.dense_heads import HEADS
from mmdet_asap.predict.runtimes import installed_runtimes
from tests.export import models
from tests.hosts.small_models import config


@pytest.mark.parametrize('name', [*HEADS, 'masks', *models.RESCORERS, *models.MODERN])
def test_each_runtime_gives_the_models_results(name, tmp_path):
    if name in models.RESCORERS:
        cfg = models.add_rescorer(config('retinanet'), name, tmp_path / 'r.pth')
        cfg.model.test_cfg.score_thr = 0.2
        cfg.test_dataloader.dataset.pipeline.insert(2, dict(type='Pad', size_divisor=48))
    elif name in models.MODERN:
        cfg = models.modern(name)
    else:
        cfg = models.dense(name) if name in HEADS else models.with_masks('greedy_faster_rcnn')
    exporter = models.exporter_of(cfg)
    for path in (tmp_path / 'model.onnx', tmp_path / 'model.pt2'):
        exporter.write(path, 'fp32', models.scene_files(tmp_path))
        assert exporter.metadata.batch_size is None
        for runtime in installed_runtimes(path):
            detector = Detector(path, runtime=runtime)
            models.assert_same(detector, cfg, exporter.graph.model, models.scenes())
