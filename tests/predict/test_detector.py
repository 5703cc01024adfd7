"""`Detector` on MMDetection's configs and models. tests/export has it on files."""

import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector
from mmengine import Config
from pycocotools.mask import encode

from mmdet_asap import Detector, explain
from mmdet_asap.errors import InputError
from tests.export.models import STOCK, add_rescorer
from tests.hosts.small_models import config, trained
from tests.predict.models import assert_same, mask_rcnn, retinanet, scene


def stock_model(name):
    model = trained(name)
    model.cfg = config(name)
    return model


def changed(options):
    cfg = config('retinanet')
    cfg.merge_from_dict(options)
    return cfg


def applied(detector):
    return {row.stage for row in explain(detector.backend.model) if row.is_applied}


@pytest.mark.parametrize('name', ['retinanet', 'greedy_faster_rcnn'])
def test_it_equals_inference_detector(name):
    model, picture = stock_model(name), scene()[10:, :200]
    expected = inference_detector(model, picture).pred_instances.numpy()
    built, from_config = Detector(model), Detector(config(name))
    assert_same(built(picture), (expected.bboxes, expected.scores, expected.labels, None))
    found = from_config(picture)
    np.testing.assert_allclose(found.boxes, expected.bboxes, atol=1e-3)
    assert found.labels.tolist() == expected.labels.tolist()
    assert applied(from_config) and not applied(built)
    assert built.classes == from_config.classes == list(config(name).metainfo.classes)


def test_masks_are_inference_detectors_and_rle_is_never_pasted(tmp_path, monkeypatch):
    detector, picture = Detector(*mask_rcnn(tmp_path)), scene()
    model = detector.backend.model
    masks = inference_detector(model, picture).pred_instances.masks.numpy()
    assert masks.any() and np.array_equal(detector(picture).masks, masks)
    with torch.profiler.profile() as profile:
        found = Detector(model, masks='rle')(picture)
    assert found.masks == encode(np.asfortranarray(masks.transpose(1, 2, 0), np.uint8))
    ops = {event.name for event in profile.events() if 'paste_masks' in event.name}
    assert ops == {'mmdet_asap::paste_masks_rle'}
    assert detector(np.zeros((50, 70, 3), np.uint8)).masks.shape[1:] == (50, 70)


@pytest.mark.parametrize('where', ['model', 'hook'])
def test_a_configs_own_options_hold(where, tmp_path):
    cfg = add_rescorer(changed({}), 'pairwise', tmp_path / 'rescorer.pth')
    cfg.model.update(final_score_thr=[0, 1, 0, 0, 0], network='fp32')
    if where == 'hook':
        options = {key: cfg.model.pop(key) for key in ('rescorer', 'final_score_thr', 'network')}
        cfg.model.type = cfg.model.pop('base_type')
        cfg.custom_hooks = [dict(type='mmdet_asap.ASAPHook', priority='HIGH', **options)]
    detector = Detector(cfg)
    found, plain = detector(scene()), retinanet()(scene())
    assert list(detector.final_score_thr) == [0, 1, 0, 0, 0] and retinanet().final_score_thr is None
    assert 0 < len(found.labels) == (plain.labels != 1).sum() < len(plain.labels)
    assert abs(found.scores[0] - plain.scores[plain.labels != 1]).min() > 1e-4
    assert 'layers' in applied(detector) - applied(retinanet())


def test_network_and_classes_replace_the_configs():
    detector = Detector(config('retinanet'), network='fp32', classes='abcde')
    assert 'layers' in applied(detector) and detector.classes == list('abcde')


def test_a_grey_pipeline_gets_a_grey_picture():
    model, seen = stock_model('retinanet'), []
    model.cfg = copy.deepcopy(model.cfg)
    model.cfg.test_dataloader.dataset.pipeline[0].update(color_type='grayscale', to_float32=True)
    preprocess = model.data_preprocessor.forward

    def forward(data, training):
        seen.append(data['inputs'][0])
        return preprocess({**data, 'inputs': [seen[0].expand(3, -1, -1)]}, training)

    model.data_preprocessor.forward = forward
    Detector(model)(scene())
    assert seen[0].dtype == torch.float32
    assert np.array_equal(seen[0], cv2.cvtColor(scene(), cv2.COLOR_BGR2GRAY)[None])


def test_it_takes_arrays_paths_and_lists_and_changes_none(tmp_path):
    detector, picture = retinanet(), scene()
    picture.flags.writeable = False
    cv2.imwrite(str(path := tmp_path / 'a.png'), picture)
    expected = detector(picture)
    assert detector([]) == []
    for found in (detector(path), *detector([str(path), picture] * 5), *detector((picture,))):
        assert_same(found, expected)
    for wrong, cause in [(None, 'not read'), (picture / 2, 'float64'), ('no.jpg', 'No such file')]:
        with pytest.raises(InputError, match=cause):
            detector(wrong)


def test_a_stream_is_lazy_and_keeps_nothing():
    made = []

    def endless():
        while True:
            made.append(weakref.ref(picture := scene(len(made))))
            yield picture

    stream = retinanet().stream(endless())
    for place in range(4):
        name, picture, found = next(stream)
        assert name == place == len(made) - 1
        assert_same(found, retinanet()(scene(place)))
    assert [own() is None for own in made] == [True, True, True, False]


def test_a_thin_picture_is_skipped_or_run_in_tiles():
    strip, errors = np.tile(scene()[90:92], (1, 2, 1)), []
    assert [name for name, *_ in retinanet().stream([strip, scene()], errors.append)] == [1]
    assert str(*errors).startswith('Picture 0: 512 x 2 pixels are over 200 times')
    assert Detector(retinanet().backend.model, tile=256)(strip).boxes.shape[1] == 4


def test_thresholds_on_a_result():
    found = retinanet()(scene())
    assert_same(found.above(None), found)
    assert found.above(0.5).scores.tolist() == [score for score in found.scores if score > 0.5]
    assert set(found.above([1, 0, 1, 1, 1]).labels) == {1}
    with pytest.raises(InputError, match='order of detector.classes'):
        found.above({'cross': 0.5})


def test_threads_share_it_and_it_pickles():
    detector, pictures = retinanet(), [scene(number) for number in range(4)]
    alone = detector(pictures)
    with ThreadPoolExecutor(4) as threads:
        shared = list(threads.map(detector, pictures * 2))
    copied = pickle.loads(pickle.dumps(detector))(pictures)
    for found, expected in zip(shared + copied, alone * 3, strict=True):
        assert_same(found, expected)


def test_the_model_and_its_input_go_to_the_device(lazy):
    devices = []

    def stop(module, inputs):
        devices.append((inputs[0].device, module.conv1.weight.device))
        raise StopIteration

    detector = Detector(config('retinanet'), device='lazy')
    detector.backend.model.backbone.register_forward_pre_hook(stop)
    with pytest.raises(StopIteration):
        detector(scene())
    assert devices == [(lazy, lazy)]


@pytest.mark.parametrize(
    ('kind', 'cause'),
    [
        ('ByteTrack', 'ByteTrack is a tracker'),
        ('GLIP', 'GLIP needs a text prompt'),
        ('FastRCNN', 'needs proposals'),
        ('PanopticFPN', 'panoptic map'),
    ],
)
def test_other_models_are_refused_before_they_are_built(kind, cause):
    for model in (dict(type=kind), dict(type='mmdet_asap.accelerated', base_type=kind)):
        with pytest.raises(InputError, match=cause):
            Detector(Config(dict(model=model)))


def test_wrong_arguments_are_refused():
    cfg, model = config('retinanet'), stock_model('retinanet')
    deep = copy.deepcopy(cfg)
    deep.test_dataloader.dataset.pipeline[0].color_type = 'unchanged'
    for source, options, cause in [
        (cfg, dict(masks='polygons'), "'pixels' or 'rle'"),
        (cfg, dict(runtime='openvino'), 'a config or a built model takes none'),
        (cfg, dict(threads=0), 'threads is 0'),
        (cfg, dict(device='cuda:99'), 'cannot be used'),
        (changed({'test_checkpoint': None}), {}, 'names no test_checkpoint'),
        (Config(dict(model=cfg.model)), {}, 'no test pipeline'),
        (Config(dict(cfg.to_dict(), test_checkpoint=None)), {}, 'names no test_checkpoint'),
        (deep, {}, '8-bit'),
        (str(STOCK / 'none.py'), {}, 'is not a file'),
        ('model.onnx', dict(checkpoint='w.pth'), 'an exported file takes none'),
        ('model.onnx', dict(device='cuda'), 'an exported file takes none'),
        (model, dict(network='bf16'), 'a built model takes none'),
        (model, dict(classes=['one']), 'give 5'),
        (trained('retinanet'), {}, 'no config'),
        (torch.nn.ReLU(), {}, 'Got a ReLU'),
    ]:
        with pytest.raises(InputError, match=cause):
            Detector(source, **options)
    detector = Detector(model)
    model.train()
    with pytest.raises(InputError, match='training mode'):
        detector(scene())
