"""Exports each kind of model in both formats. Too slow for `make test`: run it by name."""

import copy
from importlib.util import find_spec

import pytest

from mmdet_asap.cli.main import main
from mmdet_asap.export import load, writing
from mmdet_asap.measure.exported import find_difference
from mmdet_asap.measure.nms.dense_heads import HEADS
from mmdet_asap.predict.exported import runtimes_for
from tests.export import models
from tests.hosts.small_models import config


@pytest.mark.parametrize('name', [*HEADS, 'masks', *models.RESCORERS])
def test_each_runtime_gives_the_models_results(name, tmp_path):
    if name in models.RESCORERS:
        cfg = models.add_rescorer(copy.deepcopy(config('retinanet')), name, tmp_path / 'r.pth')
        cfg.model.test_cfg.score_thr = 0.2
        cfg.test_dataloader.dataset.pipeline.insert(2, dict(type='Pad', size_divisor=48))
    else:
        cfg = models.dense(name) if name in HEADS else models.with_masks('greedy_faster_rcnn')
    graph = models.graph_of(cfg)
    metadata = models.metadata_of(cfg, graph)
    program = writing.trace(graph, metadata)
    for path in (tmp_path / 'model.onnx', tmp_path / 'model.pt2'):
        writing.write(program, graph, metadata, path)
        detectors = [load(path, runtime) for runtime in filter(find_spec, runtimes_for(path))]
        assert find_difference(graph.model, detectors[0].backend, models.scenes()[0]) is None
        for detector in detectors:
            models.assert_same(detector, cfg, graph.model, models.scenes())


@pytest.mark.parametrize('suffix', ['.pt2', '.onnx'])
def test_swin_gives_a_right_file_for_any_number_of_pictures(suffix, tmp_path, capsys):
    cfg, path = models.dense('RetinaNet'), tmp_path / f'model{suffix}'
    sizes = dict(embed_dims=16, depths=(2, 1, 1), num_heads=(1, 1, 1), strides=(8, 2, 2))
    cfg.model.backbone = dict(type='SwinTransformer', patch_size=8, out_indices=(0, 1, 2), **sizes)
    cfg.model.neck.in_channels = [16, 32, 64]
    model = models.graph_of(cfg).model.eval()
    command = ['export', *models.save(cfg, model, tmp_path), '--out', str(path)]
    with pytest.raises(SystemExit):
        main(command)
    assert '--size 192 256' in capsys.readouterr().err
    main([*command, '--size', '192', '256'])
    for runtime in filter(find_spec, runtimes_for(path)):
        models.assert_same(
            load(path, runtime), cfg, model, models.scenes()[:2] * 2 + models.scenes()[:1]
        )
