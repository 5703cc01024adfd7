import re

import numpy as np
import pytest
import torch
from PIL import Image

from mmdet_asap.cli.main import main
from mmdet_asap.demo.compare import PICTURE_MARK, compare
from mmdet_asap.files import refuse_foreign
from mmdet_asap.measure.fps.compare import ACCELERATED, STOCK
from tests.runs import DEMO, metrics, refusal

pytestmark = pytest.mark.usefixtures('scratch')

FASTER = 'greedy_faster_rcnn.py'
ROW = re.compile(r' +(stock|accelerated) +([\d.]+) +(.*)')


def test_demo_prints_both_rivals_and_draws_their_boxes(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv('COLUMNS', '80')
    threads = torch.get_num_threads()
    main(['demo', '--images', '2', '--gamma', '0.25', '--work-dir', str(tmp_path / 'new')])
    assert torch.get_num_threads() == threads

    printed = capfd.readouterr().out
    assert 'mmengine' not in printed and 'annotations' not in printed
    _, *tables = re.split(r'(?m)^ +(?:Faster R-CNN|Cascade R-CNN|RetinaNet) *$', printed)
    assert 'gamma 0.25' in printed
    for table, columns in zip(tables, (4, 4, 2), strict=True):
        rows = ROW.findall(table)
        assert [row[0] for row in rows] == ['stock', 'accelerated']
        (ap, times), (own_ap, cells) = [(float(row[1]), row[2].split()) for row in rows]
        assert ap > 50 and len(times) == columns
        assert own_ap == pytest.approx(ap, abs=1)
        for before, ms, gain in zip(times, cells[::2], cells[1::2], strict=True):
            assert float(gain[:-1]) == pytest.approx(float(before) / float(ms), rel=0.2, abs=0.06)

    refuse_foreign(tmp_path / 'new/detections.png', PICTURE_MARK, 'known to the next run')
    pixels = np.array(Image.open(tmp_path / 'new' / 'detections.png').convert('RGB'))
    triangle_boxes = (pixels[:-60] == (0, 130, 0)).all(axis=2)  # The legend is left out.
    assert all(half.sum() > 1000 for half in np.array_split(triangle_boxes, 2, axis=1))


@pytest.mark.parametrize(('gamma', 'same'), [(0, True), (1, False)])
def test_gamma_reaches_asap_alone(gamma, same):
    runs = compare(FASTER, images=1, gamma=gamma)
    greedy, asap = (runs[step].results[0].rows for step in (STOCK, ACCELERATED))
    assert (greedy.shape == asap.shape and np.allclose(greedy, asap, atol=0.01)) == same


def test_a_users_picture_is_not_replaced(tmp_path, capsys):
    Image.new('RGB', (1200, 1010)).save(tmp_path / 'detections.png')
    assert 'so it stays' in refusal(capsys, 'demo', '--work-dir', tmp_path)


def test_the_asap_config_works_alone(tmp_path):
    main(['test', DEMO, '--work-dir', str(tmp_path)])
    assert metrics(tmp_path)['coco/bbox_mAP'] > 0.65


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
