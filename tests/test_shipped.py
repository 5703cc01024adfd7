"""The shipped configs, against the stock ones."""

import re
from pathlib import Path

import mmdet
import mmengine
import pytest
from mmdet.models import BBoxHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.registry import init_default_scope

import mmdet_asap
from mmdet_asap.hosts.swap import stock_class
from tests.runs import ROOT

FAST = sorted(p.name for p in ROOT.glob('configs/*.py') if p.name.startswith(('asap_', 'fast_')))


def shapes(cfg):
    init_default_scope('mmdet')
    cfg.model.backbone.base_channels = 1  # Real widths take seconds to fill.
    model = MODELS.build(cfg.model)
    return model, {key: value.shape for key, value in model.state_dict().items()}


def post_processors(model):
    """The packages that the heads' classes come from."""
    heads = [part for part in model.modules() if isinstance(part, BaseDenseHead | BBoxHead)]
    return {type(head).__module__.partition('.')[0] for head in heads}


@pytest.fixture(scope='module')
def zoo():
    """The stock config of each checkpoint in the zoo."""
    stock = Path(mmdet.__file__).parent / '.mim'
    entries = [
        entry
        for family in ('faster_rcnn', 'cascade_rcnn', 'retinanet')
        for entry in mmengine.load(stock / 'configs' / family / 'metafile.yml')['Models']
    ]
    return {entry.get('Weights'): entry['Config'].removeprefix('configs/') for entry in entries}


@pytest.mark.parametrize('name', FAST)
def test_a_fast_config_takes_its_stock_twins_weights(name, zoo):
    fast = Config.fromfile(mmdet_asap.config(name))
    plain = re.sub('fast_(?=retina)|_fp32|_bf16|_int8', '', name)
    twin = Config.fromfile(mmdet_asap.config(re.sub('asap_|fast_', 'greedy_', plain)))
    assert 'mmdet_asap' not in str(twin.model)
    assert fast.load_from is None
    if 'voc' not in name and 'anchors' not in name:  # mmdet's index of the zoo lists neither.
        assert zoo[fast.test_checkpoint] in fast.text
    model, weights = shapes(fast)
    stock, stock_weights = shapes(twin)
    assert stock_class(model) is type(stock) and weights == stock_weights
    assert post_processors(model) == {'mmdet_asap'} and post_processors(stock) == {'mmdet'}
    if name.startswith('asap_'):
        head = model.bbox_head if 'rpn' in name else model.rpn_head
        assert stock_class(head) is mmdet_asap.ASAPRPNHead
        assert head.test_cfg.nms.type == 'ASAPNMS'
