import re
import shutil
from pathlib import Path

import pytest
import torch

from mmdet_asap import demo
from mmdet_asap.cli.main import main
from mmdet_asap.engine.checkpoints import read_checkpoint
from tests.runs import DEMO, SHORT_TRAINING, cut, refusal

pytestmark = pytest.mark.usefixtures('scratch')


def test_resuming_goes_on_and_runs_no_text_from_the_checkpoint(trained_checkpoint, tmp_path):
    checkpoint = read_checkpoint(trained_checkpoint)
    checkpoint['meta']['config'] = "open('ran', 'w').close()"
    (tmp_path / 'w').mkdir()
    torch.save(checkpoint, 'w/epoch_1.pth')
    cut(shutil.copy('w/epoch_1.pth', 'w/epoch_2.pth'))
    (tmp_path / 'w/last_checkpoint').touch()
    options = [*SHORT_TRAINING, 'train_cfg.max_epochs=2']
    main(['train', DEMO, '--work-dir', 'w', '--resume', '--cfg-options', *options])
    assert 'resumed epoch: 1' in next(tmp_path.glob('w/*/*.log')).read_text()
    assert read_checkpoint('w/epoch_2.pth')['meta']['iter'] == 4
    assert not (tmp_path / 'ran').exists()


def test_fine_tuning_takes_other_classes_and_scales_the_rate():
    options = [
        f'load_from={demo.checkpoint("faster_rcnn")}',
        'model.roi_head.bbox_head.num_classes=7',
        'auto_scale_lr.base_batch_size=8',
        *SHORT_TRAINING,
    ]
    main(['train', DEMO, '--work-dir', 'w', '--auto-scale-lr', '--cfg-options', *options])
    checkpoint = read_checkpoint('w/epoch_1.pth')
    assert len(checkpoint['state_dict']['roi_head.bbox_head.fc_cls.bias']) == 8
    assert checkpoint['optimizer']['param_groups'][0]['initial_lr'] == pytest.approx(1e-6 / 4)


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        (['--auto-scale-lr'], 'base_batch_size'),
        (['--resume', 'nothing.pth'], 'nothing.pth is not a file'),
        (['--resume', demo.checkpoint('faster_rcnn')], 'no training state'),
        (['--work-dir', __file__], 'Give another --work-dir'),
        (['--cfg-options', 'model.roi_head.bbox_head.num_classes=4'], 'Set num_classes to 5'),
        (['--cfg-options', 'optim_wrapper.optimizer.type=Adamw'], "mean 'AdamW'?"),
        (['--data-root', 'nowhere'], 'zips/train2017.zip'),
        pytest.param(
            ['--amp'], 'needs a GPU', marks=pytest.mark.skipif('torch.cuda.is_available()')
        ),
    ],
)
def test_a_mistake_is_one_line(capsys, flags, cause):
    assert cause in refusal(capsys, 'train', DEMO, *flags, '--cfg-options', *SHORT_TRAINING)


def test_validation_is_scored_without_final_score_thr(few_scenes):
    truth = few_scenes / 'annotations/instances_val2017.json'
    options = [option for option in SHORT_TRAINING if not option.startswith('val_')]
    options += [f'val_{part}.ann_file={truth}' for part in ('evaluator', 'dataloader.dataset')]
    options += [f'load_from={demo.checkpoint("faster_rcnn")}', 'train_cfg.val_interval=1']
    main(['train', DEMO, '--work-dir', 'w', '--cfg-options', *options, 'model.final_score_thr=1'])
    (log,) = Path('w').glob('*/*.log')
    assert float(re.search(r'coco/bbox_mAP: (\S+)', log.read_text())[1]) > 0.3
    assert 'final_score_thr=1' in Path('w/asap_faster_rcnn.py').read_text()
