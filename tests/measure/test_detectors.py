import pytest
from mmdet.registry import MODELS
from PIL import Image

from mmdet_asap import ASAPRPNHead
from mmdet_asap.errors import InputError
from mmdet_asap.measure.configs import config_lines, is_ours, stock_config
from mmdet_asap.measure.detectors import ConfigSubject, load_pair
from mmdet_asap.measure.subjects import Inputs
from tests.measure.benchmarks import changed

HOOK = dict(type='mmdet_asap.ASAPHook', gamma=0.6)


@pytest.mark.parametrize(
    'options',
    [
        dict(model__gamma=0.5, model__network='bf16', model__rescorer='r.pth', custom_hooks=[HOOK]),
        dict(model__test_cfg__rpn__nms=dict(_delete_=True, type='MaxPoolNMS')),
        dict(model__rpn_head__type=ASAPRPNHead, default_hooks__asap=HOOK),
    ],
)
def test_the_baseline_has_nothing_of_ours(options):
    cfg = stock_config(changed('asap_faster_rcnn', **options).cfg)
    assert cfg.model == changed('greedy_faster_rcnn').cfg.model
    assert 'ASAPHook' not in repr(cfg)


def test_the_baseline_keeps_a_threshold_of_zero_and_two_scales():
    options = dict(
        model__type='mmdet_asap.two_scale', model__detector_type='mmdet_asap.accelerated'
    )
    choice = changed('asap_faster_rcnn', model__test_cfg__rpn__nms__iou_threshold=0, **options)
    stock, ours = load_pair(choice, Inputs())
    assert stock.model.rpn_head.test_cfg.nms == dict(type='nms', iou_threshold=0)
    assert not any(map(is_ours, stock.model.modules())) and ours.gamma == 0.3
    assert 'asap_two_scale' in vars(stock.model)


def test_a_class_built_on_ours_is_no_baseline(monkeypatch):
    monkeypatch.setitem(MODELS.module_dict, 'MyHead', type('MyHead', (ASAPRPNHead,), {}))
    with pytest.raises(InputError, match='no stock form.*rpn_head is a MyHead'):
        load_pair(changed('asap_faster_rcnn', model__rpn_head__type='MyHead'), Inputs())


def test_a_preprocessor_beside_the_model_is_used_as_the_runner_does():
    choice = changed('retinanet')
    choice.cfg.data_preprocessor = dict(choice.cfg.model.pop('data_preprocessor'), mean=[1, 2, 3])
    assert ConfigSubject(choice, Inputs()).model.data_preprocessor.mean.flatten().tolist() == [
        1,
        2,
        3,
    ]


def test_a_line_undoes_the_gamma_of_the_model_and_of_its_hooks():
    other = dict(type='NumClassCheckHook')
    cfg = changed('asap_faster_rcnn', model__gamma=0.5, custom_hooks=[other, HOOK]).cfg
    pasted = dict(model=dict(own=1))
    exec(config_lines(cfg, dict(gamma=None)), pasted)
    assert pasted['model'] == dict(own=1, gamma=None)
    assert pasted['custom_hooks'] == [other, dict(HOOK, gamma=None)]


@pytest.mark.parametrize('content', ['no picture', ''])
def test_a_folder_skips_hidden_files_and_names_a_damaged_picture(tmp_path, content):
    (tmp_path / '.ipynb_checkpoints').mkdir()
    for name in ('._a.jpg', '.ipynb_checkpoints/a.jpg', 'notes.txt', 'b.JPG'):
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match='b.JPG: it is damaged'):
        ConfigSubject(changed('retinanet'), Inputs(image_folder=str(tmp_path)))
    Image.new('RGB', (64, 64)).save(tmp_path / 'b.JPG')
    detector = ConfigSubject(changed('retinanet'), Inputs(image_folder=str(tmp_path)))
    assert detector.images == 1
    (tmp_path / 'b.JPG').write_text(content)
    with pytest.raises(InputError, match='b.JPG: it is damaged'):
        detector.batch(0)
