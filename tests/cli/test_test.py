import shutil

import mmengine
import pytest

from mmdet_asap import demo
from mmdet_asap.cli.main import main
from tests.runs import DEMO, metrics, refusal

STOCK = 'demo/greedy_faster_rcnn.py'
pytestmark = pytest.mark.usefixtures('scratch')


def test_the_config_names_its_own_checkpoint(few_scenes, tmp_path):
    main(['test', DEMO, '--out', 'out.pkl', '--show-dir', 'shown', '--data-root', str(few_scenes)])
    assert metrics('work_dirs/asap_faster_rcnn')['coco/bbox_mAP'] > 0.3
    assert len(mmengine.load('out.pkl')) == 5
    assert len(list(tmp_path.glob('work_dirs/*/*/shown/*'))) == 5


def test_tta_with_a_checkpoint_from_training(trained_checkpoint, few_scenes):
    flags = ['--tta', '--work-dir', 'w', str(trained_checkpoint), '--data-root', str(few_scenes)]
    merger = ['tta_model.type=DetTTAModel', 'tta_model.tta_cfg.max_per_img=100']
    by_class = 'tta_model.tta_cfg.nms.iou_threshold=[0.5,0.5,0.4,0.5,0.6]'
    main(['test', DEMO, *flags, '--work-dir', 'lists', '--cfg-options', *merger, by_class])
    main(['test', DEMO, *flags, '--cfg-options', 'model.final_score_thr=1'])  # off, for mAP
    assert min(metrics(folder)['coco/bbox_mAP'] for folder in ('w', 'lists')) > 0.3
    assert mmengine.Config.fromfile('w/asap_faster_rcnn.py').model.type == 'DetTTAModel'


@pytest.mark.parametrize(
    ('argv', 'cause'),
    [
        (['nothing.py'], 'nothing.py is not a file'),
        (['asap_faster_rcnn.py'], 'zips/val2017.zip'),
        ([DEMO, 'nothing.pth'], 'nothing.pth is not a file'),
        ([demo.checkpoint('faster_rcnn'), DEMO], 'Give the config first'),
        ([DEMO, DEMO], 'is not a torch checkpoint'),
        (
            [DEMO, '--cfg-options', 'model.roi_head.bbox_head.num_classes=6'],
            'does not fit the model',
        ),
        ([DEMO, '--out', 'out.json'], '.pkl'),
        ([DEMO, '--out', f'{__file__}/out.pkl'], 'not a folder'),
        ([DEMO, '--work-dir', __file__], 'Give another --work-dir'),
        ([DEMO, '--show-dir', __file__], 'Give another --show-dir'),
        ([DEMO, '--cfg-options', 'model.neck.type=FNP'], "'FNP' is in no registry"),
        ([DEMO, '--cfg-options', 'test_evaluator.type=CocoMetrik'], "mean 'CocoMetric'?"),
        ([STOCK, '--cfg-options', 'model.rescorer=r.pth'], "model.base_type to 'FasterRCNN'"),
        ([DEMO, '--launcher', 'pytorch'], 'torchrun'),
        ([DEMO, '--cfg-options', 'test_checkpoint=None'], 'names no test_checkpoint'),
        ([DEMO, '--cfg-options', 'model.test_cfg.rpn.nms.gamma=1.5'], 'gamma'),
        ([DEMO, '--cfg-options', 'model.test_cfg.rpn.nms.iou_threshold=70'], 'iou_threshold'),
    ],
)
def test_a_mistake_is_one_line(capsys, argv, cause):
    assert cause in refusal(capsys, 'test', *argv)


def test_no_output_replaces_an_input(few_scenes, tmp_path, capsys):
    root = shutil.copytree(few_scenes, tmp_path / 'data')
    shutil.copy(demo.checkpoint('faster_rcnn'), 'weights.pkl')
    truth = shutil.copy(root / 'annotations/instances_val2017.json', 'truth.bbox.json')
    (tmp_path / 'mine.py').write_text(f'_base_ = {DEMO!r}  # a comment')
    before = {path: path.read_bytes() for path in tmp_path.rglob('*.*')}
    metric = [f'test_evaluator.ann_file={truth}', 'test_evaluator.outfile_prefix=./truth']
    for flags in (
        ['--out', 'new/../weights.pkl'],
        ['--show-dir', root / 'val2017'],
        ['--cfg-options', *metric],
    ):
        command = ['test', 'mine.py', 'weights.pkl', '--data-root', root, '--work-dir', '.']
        assert 'is also an input' in refusal(capsys, *command, *flags)
    assert {path: path.read_bytes() for path in before} == before


def test_only_an_earlier_runs_outputs_are_replaced(few_scenes, tmp_path, capsys):
    command = ['test', DEMO, '--data-root', str(few_scenes), '--out', 'out.pkl', '--show-dir']
    command += [str(tmp_path / 'shown'), '--cfg-options', 'test_evaluator.outfile_prefix=out']
    main(command)
    main(command)
    shutil.copy(few_scenes / 'val2017/000003.png', 'shown')
    assert '000003.png is not a drawing' in refusal(capsys, *command)
    mmengine.dump([dict(image_id=1, category_id=1, bbox=[0, 0, 9, 9], score=1)], 'out.bbox.json')
    assert 'out.bbox.json is not a file of' in refusal(capsys, *command)
    mmengine.dump(['mine'], 'out.pkl')
    assert 'out.pkl is not a pickle of predictions' in refusal(capsys, *command)


def test_final_score_thr_acts_on_written_results_but_not_on_map(few_scenes):
    command = ['test', DEMO, '--data-root', str(few_scenes), '--work-dir']
    options = ['--cfg-options', 'model.final_score_thr=0.95', 'test_evaluator.outfile_prefix=out']
    main([*command, 'all'])
    main([*command, 'cut', *options])
    assert metrics('cut')['coco/bbox_mAP'] == metrics('all')['coco/bbox_mAP']
    main([*command, 'written', *options, 'test_evaluator.format_only=True'])
    assert min(entry['score'] for entry in mmengine.load('out.bbox.json')) > 0.95


def test_mmcv_without_kernels_for_the_device_fails_at_the_start(capsys, monkeypatch):
    def nms(*_):
        raise RuntimeError('nms_impl: implementation for device cuda:0 not found.\n')

    monkeypatch.setattr('mmcv.ops.nms', nms)
    assert 'mmcv has no kernels for' in refusal(capsys, 'test', DEMO)
