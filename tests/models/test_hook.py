import pytest
from mmengine import Config
from mmengine.runner import Runner

import mmdet_asap
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.swap import Swapped


def run_test(work_dir, **hook):
    cfg = Config.fromfile(mmdet_asap.config('demo/greedy_faster_rcnn.py'))
    cfg.update(work_dir=str(work_dir), load_from=cfg.test_checkpoint)
    cfg.test_dataloader.dataset.indices = 4
    if hook:
        cfg.default_hooks.asap = dict(type='mmdet_asap.ASAPHook', **hook)
    runner = Runner.from_cfg(cfg)
    return runner, runner.test()['coco/bbox_mAP']


@pytest.mark.usefixtures('scratch')
def test_hook_accelerates_a_stock_runner(tmp_path):
    _, stock = run_test(tmp_path)
    runner, ours = run_test(tmp_path, gamma=0, network='fp32')
    assert ours == stock > 0
    assert isinstance(runner.model.roi_head.bbox_head, Swapped)
    assert isinstance(runner.model.backbone, Swapped)
    assert runner.model.rpn_head.test_cfg.nms.gamma == 0


@pytest.mark.parametrize('option', ['gamma', 'network'])
def test_bad_option_is_refused_at_once(option):
    with pytest.raises(InputError, match=option):
        mmdet_asap.ASAPHook(**{option: '0.3'})
