"""A test run gets RLE from the model unless something needs pixels, and writes the same files."""

import threading
from pathlib import Path

import mmengine
import pytest
import torch
from mmdet.evaluation import CocoMetric, LVISMetric
from mmdet.registry import HOOKS, METRICS, MODELS
from mmengine.hooks import Hook

from mmdet_asap import accelerate, demo
from mmdet_asap.cli.main import main
from mmdet_asap.engine.rle import _SkipsEncoding
from mmdet_asap.hosts.rle import as_rle, rle_masks
from mmdet_asap.hosts.swap import swap
from tests.hosts.small_models import Calls, config, detect

NAME = 'greedy_faster_rcnn'
MASK_HEAD = dict(type='FCNMaskHead', num_convs=1, in_channels=32, conv_out_channels=8)


@pytest.fixture(scope='module')
def files(tmp_path_factory):
    """The config and checkpoint of the demo's Faster R-CNN, with an untrained mask head."""
    folder, cfg = tmp_path_factory.mktemp('masks'), mmengine.Config(config(NAME).to_dict())
    cfg.model.roi_head.mask_head = dict(MASK_HEAD, num_classes=5)
    cfg.model.test_cfg.rcnn.mask_thr_binary = 0.5
    cfg.model.test_cfg.rpn.max_per_img = 50
    cfg.test_evaluator.update(metric='segm', format_only=True, outfile_prefix='out')
    cfg.test_dataloader.dataset.indices = 2
    torch.manual_seed(0)
    with mmengine.DefaultScope.overwrite_default_scope('mmdet'):
        model = MODELS.build(cfg.model).eval()
    weights = torch.load(demo.checkpoint('faster_rcnn'), weights_only=True)
    model.load_state_dict(weights.get('state_dict', weights), strict=False)
    torch.save(model.state_dict(), folder / 'masks.pth')
    cfg.model.update(type='mmdet_asap.accelerated', base_type='FasterRCNN')
    lines = [f'{key} = {value!r}\n' for key, value in cfg.to_dict().items()]
    (folder / 'masks.py').write_text(''.join(lines))
    return str(folder / 'masks.py'), str(folder / 'masks.pth'), accelerate(model)


@HOOKS.register_module(force=True)
class MaskReadingHook(Hook):
    def after_test_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        assert outputs[0].pred_instances.masks.dtype == torch.bool


@METRICS.register_module(force=True)
class MaskReadingMetric(CocoMetric):
    def process(self, data_batch, data_samples):
        assert data_samples[0]['pred_instances']['masks'].dtype == torch.bool
        super().process(data_batch, data_samples)


@pytest.mark.usefixtures('scratch')
def test_a_run_writes_the_same_files_from_rle_as_from_pixels(files, few_scenes):
    def run(*flags):
        with Calls() as calls:
            main(['test', *files[:2], '--data-root', str(few_scenes), '--out', 'out.pkl', *flags])
        dumped = [sample['pred_instances']['masks'] for sample in mmengine.load('out.pkl')]
        ops = {name.split('.')[1] for name, _ in calls.calls if 'paste_masks' in name}
        return ops, Path('out.segm.json').read_text(), dumped

    ops, *written = run()
    assert ops == {'paste_masks_rle'} and len({own['counts'] for own in written[1][0]}) > 2
    for flags in (
        ['--show-dir', 'shown'],
        ['--cfg-options', 'test_evaluator.type=MaskReadingMetric'],
        ['--cfg-options', 'default_hooks.mine.type=MaskReadingHook'],
    ):
        assert run(*flags) == ({'paste_masks'}, *written)


def test_lvis_keeps_the_same_results(files):
    def kept(masks, is_swapped):
        metric = object.__new__(LVISMetric)  # its constructor needs the lvis package
        metric.results, metric._lvis_api = [], 'any'
        if is_swapped:
            swap(metric, _SkipsEncoding)
        sample = dict(pred_instances={**found, 'masks': masks}, img_id=1, ori_shape=(1, 1))
        metric.process({}, [sample])
        return metric.results[0][1]['masks']

    found = detect(files[2]).to_dict()
    assert kept(as_rle(found['masks']), True) == kept(found['masks'], False)


def test_rle_is_for_one_thread_and_not_for_a_model_that_may_read_pixels(files):
    model, elsewhere = files[2], []
    pixels = detect(model).masks
    with rle_masks(model):
        assert detect(model).masks == as_rle(pixels)
        thread = threading.Thread(target=lambda: elsewhere.append(detect(model).masks))
        thread.start()
        thread.join()
    assert pixels.any() and pixels.equal(elsewhere[0]) and pixels.equal(detect(model).masks)
    with model.roi_head.register_forward_hook(print), rle_masks(model):
        assert pixels.equal(detect(model).masks)
