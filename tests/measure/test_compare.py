import json
import sys

import numpy as np
import pytest
import torch
from mmdet.models import TwoStageDetector
from mmdet.registry import MODELS
from pycocotools.mask import frPyObjects

from mmdet_asap.engine.configs import load_config
from mmdet_asap.layers import bf16, int8
from mmdet_asap.measure.advice import Budget, Option, choose
from mmdet_asap.measure.fps.compare import ACCELERATED, FUSED, STOCK, Step, compare
from mmdet_asap.measure.report import Report
from mmdet_asap.measure.scoring import Detections, GroundTruth, Loss, Objects
from mmdet_asap.measure.subjects import Inputs, Subject
from tests.measure.benchmarks import benchmark, changed, child_config, demo
from tests.runs import run

FP32, BF16, INT8 = (Step(f'network={own!r}', True, own, own) for own in ('fp32', 'bf16', 'int8'))
ONE = ['--max-iter', 1, '--num-warmup', 0]
FEWER = 'test_cfg=dict(rpn=dict(max_per_img=100))'


def steps_of(result):
    return {row['step']: row for row in result['tables']['steps']['rows']}


def test_each_step_runs_its_own_model_once_an_image_in_turn(tmp_path, monkeypatch, capsys):
    seen, predict = [], TwoStageDetector.predict

    def spy(model, inputs, samples):
        network = getattr(model.backbone, 'asap_network', [None])[0]
        is_folded = isinstance(model.backbone.bn1, torch.nn.Identity)
        is_ours = type(model.roi_head.bbox_roi_extractor).__name__.startswith('Accelerated')
        seen.append((is_folded, is_ours, network))
        return predict(model, inputs, samples)

    monkeypatch.setattr(TwoStageDetector, 'predict', spy)
    config = child_config(tmp_path, 'greedy_faster_rcnn', f'model = dict({FEWER})')
    result = benchmark('fps', tmp_path, config, '--compare', '--max-iter', 2, '--num-warmup', 1)
    expected = {
        STOCK: (False, False, None),
        FUSED: (True, False, None),
        ACCELERATED: (False, True, None),
        FP32: (False, True, 'fp32'),
        **({BF16: (False, True, 'bf16')} if bf16.has_bf16('cpu') else {}),
        **({INT8: (False, True, 'int8')} if int8.has_int8('cpu') else {}),
    }
    turn = list(expected.values())
    assert seen == [*turn, *turn, *turn[1:], turn[0]]  # One pass warms up.
    rows, stages = steps_of(result), result['tables']['fps']['rows']
    assert list(rows) == [row['config'] for row in stages] == [step.name for step in expected]
    assert all(0 < row['outside_layers'] < 100 and row['pooling_ms'] for row in stages)
    for step in (FUSED, ACCELERATED, FP32):
        assert rows[step.name]['agreement'] == 100
        assert rows[step.name]['ap'] == pytest.approx(rows['stock']['ap']) and rows['stock']['ap']
    assert capsys.readouterr().out.splitlines()[-1] == result['advice'][-1]


@pytest.mark.parametrize(
    'parent, text',
    [
        ('greedy_faster_rcnn', f'model = dict({FEWER})'),
        ('asap_faster_rcnn', f"model = dict(network='bf16', {FEWER})"),
        (
            'greedy_faster_rcnn',
            f"model = dict(type='mmdet_asap.two_scale', detector_type='FasterRCNN', {FEWER})\n"
            "custom_hooks = [dict(type='mmdet_asap.ASAPHook', gamma=0.1, network='bf16')]",
        ),
    ],
    ids=['stock', 'ours', 'hook'],
)
def test_the_pasted_lines_give_the_step_that_was_measured(tmp_path, monkeypatch, parent, text):
    monkeypatch.setattr(
        'mmdet_asap.measure.fps.compare.choose', lambda steps, _: (list(steps)[-1], [])
    )
    config = child_config(tmp_path, parent, text)
    result = benchmark(
        'fps', tmp_path, config, '--compare', '--gamma', 0.9, '--networks', 'fp32', *ONE
    )
    rows = steps_of(result)
    assert rows[FP32.name]['agreement'] < 100
    config.write_text(f'{config.read_text()}{result["advice"][-1]}\n')
    (row,) = benchmark('fps', tmp_path, config, *ONE)['tables']['fps']['rows']
    assert (row['gamma'], row['ap']) == (0.9, pytest.approx(rows[FP32.name]['ap']))
    cfg = load_config(config)
    assert cfg.model.network == 'fp32' and cfg.model.test_cfg.rpn.max_per_img == 100
    assert not any(hook.get('network') for hook in cfg.get('custom_hooks', []))


def test_steps_that_cannot_be_measured_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(bf16, 'has_bf16', lambda _: False)
    monkeypatch.setattr(int8, 'has_int8', lambda _: False)
    monkeypatch.setattr('mmdet_asap.measure.fps.run.fuse_conv_bn', len)
    result = benchmark('fps', tmp_path, demo('retinanet'), '--compare', *ONE)
    assert list(steps_of(result)) == ['stock', 'accelerated', FP32.name]
    *_, fused, no_bf16, no_int8 = result['tables']['steps']['notes']
    assert 'fuse_conv_bn fails' in fused and 'no bf16' in no_bf16 and 'no int8' in no_int8


def test_masks_and_their_pooling_are_stages_of_their_own(tmp_path):
    roi_head = dict(
        mask_roi_extractor=changed('greedy_faster_rcnn').cfg.model.roi_head.bbox_roi_extractor,
        mask_head=dict(type='FCNMaskHead', num_convs=1, conv_out_channels=8, num_classes=5),
    )
    roi_head['mask_head']['in_channels'] = roi_head['mask_roi_extractor'].out_channels
    test_cfg = dict(rpn=dict(max_per_img=50), rcnn=dict(mask_thr_binary=0.5))
    text = f'model = dict(roi_head={roi_head}, test_cfg={test_cfg})'
    config = child_config(tmp_path, 'greedy_faster_rcnn', text)
    cfg = load_config(config)
    model = MODELS.build(cfg.model)
    model.load_state_dict(torch.load(cfg.test_checkpoint)['state_dict'], strict=False)
    torch.save(model.state_dict(), tmp_path / 'w.pth')
    flags = ['--compare', '--checkpoints', tmp_path / 'w.pth', *ONE, '--networks', 'fp32']
    rows = benchmark('fps', tmp_path, config, *flags)['tables']['fps']['rows']
    assert all(row['masks_ms'] > 0 and row['ap'] > 20 for row in rows)


BOXES = np.array([[0, 0, 20, 20, 0.9, 0], [40, 0, 60, 20, 0.8, 0]], 'f')
MASKS = frPyObjects(np.array([[0.0, 0, 20, 20], [40, 0, 20, 20]]), 20, 60)


def made_up(tmp_path, monkeypatch, bf16_boxes, labelled=True, bf16_masks=None):
    """Detectors of no framework, on a clock that their layers and their pooling move."""
    now = [0.0]
    monkeypatch.setattr('mmdet_asap.measure.timing.clock', lambda _: now[0] / 1000)

    class MadeUp(Subject):
        images = 2

        def layers(self):
            now[0] += self.model[0]

        def pool(self):
            now[0] += self.model[1]

        def load(self, index):
            return lambda: (self.layers(), self.pool())

        def read(self, output):
            own = (
                (bf16_boxes, bf16_masks)
                if self.name == BF16.name
                else (BOXES, bf16_masks and MASKS)
            )
            return Detections(*own)

        def methods(self):
            return [(self, 'layers', 'backbone_ms'), (self, 'pool', 'pooling_ms')]

    count = 2 * labelled
    objects = Objects(
        BOXES[:count, :4], np.zeros(count, int), np.zeros(count, bool), MASKS, (20, 60)
    )
    MadeUp.truth = GroundTruth([objects] * 2)
    times = {STOCK: (80, 20), ACCELERATED: (79, 2), FP32: (60, 2), BF16: (23, 2)}
    steps = {step: MadeUp('', ms, torch.device('cpu')) for step, ms in times.items()}
    compare(steps, [], Inputs(), Report('fps', tmp_path), [], lambda step: [step.name])
    return json.loads((tmp_path / 'fps.json').read_text())


def test_each_gain_is_credited_to_its_cause(tmp_path, monkeypatch):
    result = made_up(tmp_path, monkeypatch, BOXES + [0.1, 0, 0, 0, 0, 0])
    _, accelerated, _, bf16 = steps_of(result).values()
    assert accelerated['saved_by_ours_ms'] == pytest.approx(18)
    assert 'saved_by_torch_ms' not in accelerated
    keys = 'speed_up', 'saved_by_ours_ms', 'saved_by_torch_ms', 'agreement', 'matched', 'ap'
    assert [bf16[key] for key in keys] == pytest.approx([4, 18, 57, 0, 100, 100])
    assert result['tables']['fps']['rows'][-1]['outside_layers'] == pytest.approx(8)
    assert 'Our stages save 18.0 ms an image, and the layers 57.0 ms' in result['advice'][0]
    assert result['advice'][-1] == BF16.name


@pytest.mark.parametrize('labelled, loss', [(True, '49.50 points of mAP'), (False, '50.00 points')])
def test_a_step_that_loses_accuracy_is_not_advised(tmp_path, monkeypatch, labelled, loss):
    advice = made_up(tmp_path, monkeypatch, BOXES[:1], labelled)['advice']
    assert f'{BF16.name} is faster, but loses {loss}' in advice[0] and advice[-1] == FP32.name


def test_a_step_that_spoils_only_the_masks_is_not_advised(tmp_path, monkeypatch):
    advice = made_up(tmp_path, monkeypatch, BOXES, bf16_masks=MASKS[:1] * 2)['advice']
    assert '49.50 points of mask mAP' in advice[0] and advice[-1] == FP32.name


@pytest.mark.parametrize(
    ('later', 'loss', 'expected'),
    [
        ([50, 101, 149], 0.3, 'later'),  # Images of different sizes are no noise.
        ([50, 101, 149], 0.31, 'safe'),
        ([60, 215, 270], 0, 'safe'),
        ([99.5, 199, 298.5], 0, 'safe'),  # under 1%
        ([150, 300, 450], -1, 'safe'),
    ],
)
def test_a_later_option_needs_a_lead_beyond_the_noise_and_a_loss_within_the_budget(
    later, loss, expected
):
    options = dict(
        safe=Option('safe', [100, 200, 300], Loss('ap', 9)),
        later=Option('later', later, Loss('ap', loss)),
    )
    assert choose(options, Budget(0.3, 90))[0] == expected


def test_the_table_and_its_timing_import_no_framework():
    script = (
        'import sys, mmdet_asap.measure.fps.compare\n'
        "assert not {'mmdet', 'mmcv', 'mmengine'} & sys.modules.keys()"
    )
    run(sys.executable, '-c', script)
