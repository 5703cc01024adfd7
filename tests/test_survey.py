import json
import re

import pytest
import torch
from mmengine.structures import InstanceData

from tools import survey


def test_mask_model_is_accelerated_and_compared(tmp_path, capsys):
    out = tmp_path / 'survey.json'
    assert survey.main(['mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py', '--out', str(out)]) == 0
    report = capsys.readouterr().out
    assert '| Every head whole | 1 | 1 |' in report and report.count('| 100 | True |') == 2
    for part, count in [('SingleRoIExtractor', 2), ('FCNMaskHead', 1)]:
        assert f'| {part} | whole |  | {count} | True |' in report
    assert report.rstrip().endswith('| equal |')
    assert json.loads(out.read_text())[0]['detector'] == 'MaskRCNN'


def test_reasons_are_reported(capsys):
    assert survey.main(['yolact/yolact_r50_1xb8*']) == 0
    assert re.search(
        r'\| it suppresses by another .* \| YOLACTHead \| 1 \|', capsys.readouterr().out
    )


@pytest.mark.parametrize('field', ['bboxes', 'scores', 'labels', 'masks'])
def test_comparison_notices_a_difference(field):
    stock = InstanceData(bboxes=torch.rand(3, 4), scores=torch.rand(3), labels=torch.arange(3))
    stock.masks = torch.zeros(3, 4, 4)
    other = stock.clone()
    assert survey.are_equal(stock, other)
    setattr(other, field, stock.get(field) + 1)
    assert not survey.are_equal(stock, other)
