"""`benchmark fps --compare`, on pictures whose labels are the stock model's own detections."""

import argparse
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from detectron2 import model_zoo
from detectron2.engine import DefaultPredictor
from torch import nn
from torchvision.io import decode_image, write_png
from torchvision.ops import FrozenBatchNorm2d

from mmdet_asap import accelerate
from mmdet_asap.cli.main import main
from mmdet_asap.measure.hosts import detectron2, torchvision
from mmdet_asap.measure.subjects import STAGES, Subject
from tests.other_hosts.detectors import (
    CLASSES,
    DETECTRON2,
    MODELS,
    Ops,
    as_fields,
    config,
    inputs,
    pictures,
    predict,
    stock,
)

pytestmark = pytest.mark.filterwarnings('error:mmdet_asap runs')

CPU = torch.device('cpu')
MOBILENET = 'fasterrcnn_mobilenet_v3_large_320_fpn'
SSDLITE = 'ssdlite320_mobilenet_v3_large'
CLASS_FLAGS = '--cfg-options', f'num_classes={CLASSES + 1}'


@pytest.fixture(autouse=True)
def _in_a_data_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('mmdet_asap.measure.report.Report.plot', lambda *_: None)  # slow
    Path('annotations').mkdir(), Path('val2017').mkdir()
    for index, picture in enumerate(pictures()):
        write_png((picture * 255).byte(), f'val2017/{index}.png')


def annotate(detect, ids, id_of_label):
    """Makes what `detect` finds in each picture its objects."""
    images, objects = [], []
    for index in range(2):
        pixels = decode_image(f'val2017/{index}.png')
        height, width = pixels.shape[1:]
        images.append(dict(id=index, file_name=f'{index}.png', height=height, width=width))
        found = detect(pixels)
        for (x, y, r, b), label in zip(found['boxes'].tolist(), found['labels'], strict=True):
            if r > x and b > y:
                box = [x, y, r - x, b - y]
                objects.append(dict(image_id=index, category_id=id_of_label(int(label)), bbox=box))
    content = dict(images=images, annotations=objects, categories=[dict(id=key) for key in ids])
    Path('annotations/instances_val2017.json').write_text(json.dumps(content))


def compare(*flags):
    main(['benchmark', 'fps', *flags, '--compare', '--num-warmup', '0', '--work-dir', 'out'])
    result = json.loads(Path('out/fps.json').read_text())
    return result, *(result['tables'][name]['rows'] for name in ('fps', 'steps'))


def save_detectron2(name):
    """A config that names its weights."""
    torch.save({'model': stock(name).state_dict()}, 'w.pth')
    cfg = config(name, **{'MODEL.WEIGHTS': 'w.pth'})
    Path('model.yaml').write_text(cfg.dump())
    return cfg


def test_a_detectron2_config():
    predictor, ids = DefaultPredictor(save_detectron2('d2_mask_fpn')), [30, 2, 7, 11, 4]

    def detect(pixels):
        return as_fields(predictor(pixels.flip(0).permute(1, 2, 0).numpy()))

    annotate(detect, ids, sorted(ids).__getitem__)
    with Ops() as ops:
        result, stages, steps = compare('model.yaml', '--data-root', '.', '--networks', 'fp32')
    assert {'torchvision::nms', 'mmdet_asap::rpn_proposals'} <= ops.names
    assert [row['step'] for row in steps] == ['stock', 'accelerated', "network='fp32'"]
    assert all(row['ap'] > 95 for row in steps) and steps[1]['agreement'] == 100
    assert all(sum(row[key] for key in STAGES) == pytest.approx(row['ms']) for row in stages)
    assert result['complete'] and 'detectron2' in result['environment']
    assert 'mmdet_asap.accelerate(model' in result['advice'][-1]


def test_gamma_and_options_reach_our_steps():
    save_detectron2('d2_faster_fpn')
    flags = 'model.yaml', '--images', 'val2017', '--networks', '--gamma', '0.9', '--cfg-options'
    result, stages, steps = compare(*flags, 'MODEL.RPN.NMS_THRESH=0.1')
    assert [row['gamma'] for row in stages] == [None, 0.9]
    assert steps[1]['agreement'] < 90 and steps[1]['ap'] is None
    assert result['advice'][-1].endswith('accelerate(model, gamma=0.9)')
    assert compare(*flags, 'MODEL.RPN.NMS_THRESH=1.0')[2][1]['agreement'] == 100


@pytest.mark.parametrize(
    ('name', 'model', 'options', 'ids'),
    [
        (SSDLITE, 'tv_ssdlite', ['detections_per_img=40'], [10, 20, 30, 40, 50]),
        (MOBILENET, 'tv_faster_mobilenet', ['min_size=160', 'rpn_post_nms_top_n_test=30'], None),
    ],
)
def test_a_torchvision_name(name, model, options, ids):
    model = stock(model)
    torch.save({'model': model.state_dict(), 'args': argparse.Namespace(lr=1)}, 'w.pth')
    id_of_label = [0, *ids].__getitem__ if ids else int
    annotate(lambda pixels: predict(model, [pixels / 255])[0], ids or range(6), id_of_label)
    data = '--images', 'val2017', '--annotations', 'annotations/instances_val2017.json'
    _, _, steps = compare(
        name, '--checkpoint', 'w.pth', *data, '--networks', *CLASS_FLAGS, *options
    )
    assert all(row['ap'] > 90 for row in steps) and steps[1]['agreement'] == 100


def test_other_classes_get_no_map():
    save_detectron2('d2_retinanet')
    annotate(lambda _: dict(boxes=torch.tensor([[0, 0, 9, 9]]), labels=[1]), [1], int)
    result, _, steps = compare('model.yaml', '--data-root', '.', '--networks', '--gamma', '0.3')
    classes, gamma = result['tables']['steps']['notes'][-2:]
    assert 'not the 1 categories' in classes and 'no effect' in gamma and steps[0]['ap'] is None


@pytest.mark.parametrize('name', sorted(set(MODELS) - {'tv_ssdlite', 'tv_faster_mobilenet'}))
def test_each_stage_is_timed_and_timing_leaves_ours_running(name):
    subject = object.__new__((detectron2 if name in DETECTRON2 else torchvision).Subject)
    stages = {'backbone_ms', 'convolutions_ms', 'final_nms_ms'}
    if hasattr(stock(name), 'roi_heads'):
        stages |= {'proposals_ms', 'pooling_ms', 'roi_layers_ms'}
    if 'mask' in name:
        stages.add('masks_ms')
    for model in (stock(name), accelerate(stock(name))):
        Subject.__init__(subject, name, model, CPU)
        subject.load = lambda _, model=model: partial(model, inputs(model, pictures()[:1]))
        times, found = subject.run(0)
        assert {key for key in STAGES if times.get(key, 0) > 0} == {*stages, 'rest_ms'}
        assert len(found.rows) and found.rows.shape[1] == 6
        assert len(found.masks or ()) == len(found.rows) * ('mask' in name)


@pytest.mark.parametrize('protocol', [2, 5])
def test_the_model_zoos_arrays_load(protocol):
    save_detectron2('d2_faster_fpn')
    state = stock('d2_faster_fpn').state_dict()
    arrays = {'model': {key: value.numpy() for key, value in state.items()}, '__author__': 'zoo'}
    Path('w.pkl').write_bytes(pickle.dumps(arrays, protocol))
    loaded = detectron2.Subject('model.yaml', 'w.pkl', {}, CPU).model.state_dict()
    torch.testing.assert_close(loaded, state, atol=0, rtol=0)


def test_a_lazy_config():
    Path('lazy.py').write_text(
        'from detectron2.layers import ShapeSpec\n'
        'from detectron2.model_zoo import get_config\n'
        "model = get_config('common/models/retinanet.py').model\n"
        'model.backbone.out_channels = 8\n'
        'model.head.conv_dims = [8]\n'
        'model.head.input_shape = [ShapeSpec(channels=8)] * 5\n'
        'model.backbone.top_block.out_channels = 8\n'
        "dataloader = get_config('common/data/coco.py').dataloader\n"
        'dataloader.test.mapper.augmentations[0].short_edge_length = 64\n'
    )
    model = detectron2.instantiate(detectron2.LazyConfig.load('lazy.py').model)
    torch.save(model.state_dict(), 'w.pth')
    flags = '--images', 'val2017', '--checkpoint', 'w.pth', '--max-iter', '1', '--networks'
    _, _, steps = compare('lazy.py', *flags, '--cfg-options', 'model.test_score_thresh=0.0')
    assert steps[1]['matched'] > 0


def test_batch_norm_is_frozen_as_in_the_checkpoint():
    state = stock('tv_faster_mobilenet').state_dict()
    torch.save({k: v for k, v in state.items() if 'num_batches' not in k}, 'w.pth')
    model = torchvision.Subject(MOBILENET, 'w.pth', dict(num_classes=CLASSES + 1), CPU).model
    kinds = set(map(type, model.modules()))
    assert FrozenBatchNorm2d in kinds and nn.BatchNorm2d not in kinds


@pytest.mark.parametrize(
    ('flags', 'cause'),
    [
        (['ssd301_vgg16'], 'Give one of fasterrcnn_'),
        ([SSDLITE], 'weights with --checkpoint'),
        ([SSDLITE, '--checkpoint', 'w.pth'], 'give --cfg-options num_classes=N'),
        ([SSDLITE, '--checkpoint', 'w.pth', '--cfg-options', 'score=1'], 'takes no score'),
        ([SSDLITE, '--checkpoint', 'model.yaml'], 'is not a torch checkpoint'),
        (['missing.yaml'], "nor a config of Detectron2's model zoo"),
        (['model.yaml', '--cfg-options', 'MODEL.WRONG=1'], 'MODEL.WRONG'),
        (['model.yaml', '--cfg-options', 'MODEL.WEIGHTS=detectron2://R-50.pkl'], 'a local one'),
        (['model.yaml', '--cfg-options', 'MODEL.META_ARCHITECTURE=ProposalNetwork'], 'an R-CNN'),
        (['model.yaml', '--checkpoint', 'path.pkl'], 'pathlib.PosixPath'),
        (['model.yaml'], 'Give --data-root'),
        (['model.yaml', '--data-root', 'nowhere'], 'Cannot read nowhere'),
        (['model.yaml', '--images', '.'], 'Cannot read the image bad.png'),
    ],
)
def test_a_mistake_gets_one_line(flags, cause, capsys):
    save_detectron2('d2_faster_fpn')
    Path('path.pkl').write_bytes(pickle.dumps({'model': Path()}))
    Path('bad.png').write_text('no picture')
    with pytest.raises(SystemExit, match='1'):
        compare(*flags, '--networks')
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_a_name_in_the_model_zoo_is_found_but_only_by_compare(capsys):
    name = DETECTRON2['d2_retinanet']
    assert detectron2._find(name) == model_zoo.get_config_file(name)
    with pytest.raises(SystemExit, match='1'):
        main(['benchmark', 'sweep', name])
    assert '`benchmark fps --compare`' in capsys.readouterr().err
