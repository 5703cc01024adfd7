import pytest
import torch

from mmdet_asap import demo as weights
from mmdet_asap.errors import InputError
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.subjects import Inputs
from tests.measure.benchmarks import demo

NAMES = ['greedy_faster_rcnn', 'asap_faster_rcnn', 'asap_cascade_rcnn', 'retinanet']
DEFAULTS = [f'demo/{name}.py' for name in NAMES]
FASTER, CASCADE = map(weights.checkpoint, ['faster_rcnn', 'cascade_rcnn'])


def test_checkpoints_alone_pick_the_configs_that_they_fit():
    chosen = choose(Inputs(checkpoints=[CASCADE, FASTER]), DEFAULTS)
    expected = list(zip(NAMES, [FASTER, FASTER, CASCADE], strict=False))
    assert [(name, checkpoint) for name, _, checkpoint in chosen] == expected


def test_an_ambiguous_or_foreign_checkpoint_is_refused(tmp_path):
    torch.save(dict(state_dict=dict(weight=torch.ones(2))), tmp_path / 'other.pth')
    with pytest.raises(InputError, match='fits none of greedy_faster_rcnn.py'):
        choose(Inputs(checkpoints=[tmp_path / 'other.pth']), DEFAULTS[:1])
    with pytest.raises(InputError, match='fit the same config'):
        choose(Inputs(checkpoints=[FASTER, FASTER]), DEFAULTS[:1])


def test_one_config_twice_gets_two_names():
    chosen = choose(Inputs([demo(NAMES[0])] * 2, [FASTER]), [])
    assert [name for name, _, _ in chosen] == ['greedy_faster_rcnn (1)', 'greedy_faster_rcnn (2)']
