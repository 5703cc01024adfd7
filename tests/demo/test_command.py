import re

import mmengine
import numpy as np
import pytest
import torch
from PIL import Image

from mmdet_asap import demo
from mmdet_asap.cli.main import main
from mmdet_asap.demo.compare import compare
from tests.analysis.benchmarks import read_once
from tests.runs import DEMO, metrics, refusal

FASTER = ('greedy_faster_rcnn.py', 'asap_faster_rcnn.py')
ROW = re.compile(r' *(\S.*?)  +(stock|ours.*?)  +([\d.]+) +(.*)')


@pytest.fixture(autouse=True)
def quick(monkeypatch, scratch):
    monkeypatch.setattr('mmengine.Config.fromfile', read_once)


def test_demo_prints_both_rivals_and_draws_their_boxes(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv('COLUMNS', '80')
    threads = torch.get_num_threads()
    main(['demo', '--images', '3', '--gamma', '0.25', '--work-dir', str(tmp_path / 'new')])
    assert torch.get_num_threads() == threads

    printed = capfd.readouterr().out
    assert 'mmengine' not in printed and 'annotations' not in printed
    rows = ROW.findall(printed)
    runs = ('stock', 'ours')
    names = ('Faster R-CNN', 'Cascade R-CNN', 'RetinaNet')
    assert [row[:2] for row in rows] == [(name, run) for name in names for run in runs]
    assert 'gamma 0.25' in printed
    for name in names:
        (ap, times), *others = [(float(row[2]), row[3].split()) for row in rows if row[0] == name]
        assert ap > 50 and len(times) == (2 if name == 'RetinaNet' else 3)
        for own_ap, cells in others:
            assert own_ap == pytest.approx(ap, abs=1)
            for before, ms, gain in zip(times, cells[::2], cells[1::2], strict=True):
                assert float(gain[:-1]) == pytest.approx(
                    float(before) / float(ms), rel=0.2, abs=0.06
                )

    pixels = np.array(Image.open(tmp_path / 'new' / 'detections.png').convert('RGB'))
    triangle_boxes = (pixels[:-60] == (0, 130, 0)).all(axis=2)  # The legend is left out.
    assert all(half.sum() > 1000 for half in np.array_split(triangle_boxes, 2, axis=1))


@pytest.mark.parametrize(('gamma', 'same'), [(0, True), (1, False)])
def test_gamma_reaches_asap_alone(gamma, same):
    comparison = compare(*FASTER, images=1, gamma=gamma)
    greedy = comparison.stock.samples[0].pred_instances.bboxes
    asap = comparison.fast.samples[0].pred_instances.bboxes
    assert (greedy.shape == asap.shape and torch.allclose(greedy, asap, atol=0.01)) == same


def test_the_asap_config_works_alone(tmp_path):
    main(['test', DEMO, '--work-dir', str(tmp_path)])
    assert metrics(tmp_path)['coco/bbox_mAP'] > 0.65


def test_the_demos_ap_is_the_test_commands(tmp_path):
    coco = mmengine.load(f'{demo.data_root()}annotations/instances_val2017.json')
    mmengine.dump(dict(coco, images=coco['images'][:3]), tmp_path / 'three.json')
    few = ['test_dataloader.dataset.indices=3', f'test_evaluator.ann_file={tmp_path}/three.json']
    main(['test', DEMO, '--work-dir', str(tmp_path), '--cfg-options', *few])
    expected = 100 * metrics(tmp_path)['coco/bbox_mAP']
    assert compare(*FASTER, images=3).fast.ap == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    'flags',
    [
        ['--gamma', '1.5'],
        ['--gamma', 'nan'],
        ['--images', '0'],
        ['--images', '51'],
        ['--work-dir', __file__],
    ],
)
def test_a_bad_flag_is_named_in_one_line(flags, capsys):
    assert flags[0] in refusal(capsys, 'demo', *flags)
