import copy
import json
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer
from mmdet.models import DetTTAModel
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, ConfigDict
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from mmdet_asap import accelerate, accelerated, demo
from mmdet_asap.errors import InputError
from mmdet_asap.models import two_scale
from mmdet_asap.rescoring import attach_rescorer, attach_thresholds
from mmdet_asap.rescoring.rescorer import Rescorer
from mmdet_asap.rescoring.results import rescore_results
from tests.rescoring.made_up import CATEGORIES, run_main, save, scenes
from tests.runs import DEMO, metrics

BOXES = [[10, 10, 90, 90], [150, 20, 159, 29], [14, 10, 90, 95], [100, 100, 190, 180]]


class Echo(BaseModel):
    """A detector that predicts the `answer` of each sample."""

    def __init__(self, num_classes=3):
        super().__init__()
        self.bbox_head = torch.nn.Linear(1, 1)
        self.bbox_head.num_classes = num_classes

    def forward(self, inputs, data_samples, mode):
        return self.predict(inputs, data_samples)

    def predict(self, batch_inputs, batch_data_samples, rescale=True):
        for sample in batch_data_samples:
            sample.pred_instances = sample.answer.clone()
        return list(batch_data_samples)


def view(boxes=BOXES, scores=(0.5, 0.9, 0.3, 0.7), labels=(0, 1, 0, 2)):
    meta = dict(ori_shape=(200, 300), scale_factor=(2, 3), flip=False, flip_direction=None)
    answer = InstanceData(
        bboxes=torch.tensor(np.reshape(boxes, (-1, 4))).float(),
        scores=torch.tensor(scores),
        labels=torch.tensor(labels).long(),
    )
    return [DetDataSample(metainfo=meta, answer=answer)]


def predict(model, *views):
    data = dict(inputs=[None] * len(views), data_samples=list(views))
    if not isinstance(model, DetTTAModel):
        data = dict(inputs=None, data_samples=views[0])
    return model.test_step(data)[0].pred_instances


def through_a_file(rescorer, instances, folder):
    entries = [
        dict(
            image_id=1, category_id=CATEGORIES[label]['id'], score=score, bbox=[x, y, u - x, v - y]
        )
        for (x, y, u, v), score, label in zip(
            instances.bboxes.tolist(), instances.scores.tolist(), instances.labels, strict=True
        )
    ]
    files = save(folder / 'r.json', entries), save(folder / 't.json', scenes([1])[0])
    results = rescore_results(rescorer, *files)
    return results.scores[results.detections.entries.argsort()]


def test_copies_rescore_too_and_checkpoints_stay(trained, tmp_path):
    expected = through_a_file(trained, predict(Echo(), view()), tmp_path)
    model = attach_rescorer(attach_rescorer(Echo(), trained), trained, sort=False)
    assert list(model.state_dict()) == list(Echo().state_dict())
    for twin in model, copy.deepcopy(model).half(), pickle.loads(pickle.dumps(model)):
        with torch.autocast('cpu'):
            assert predict(twin, view()).scores.numpy() == pytest.approx(expected)
    enlarged = model.predict(None, view(np.multiply(BOXES, [2, 3, 2, 3])), rescale=False)
    assert enlarged[0].pred_instances.scores.numpy() == pytest.approx(expected)


def flipped(samples):
    for sample in samples:
        sample.set_metainfo(dict(flip=True, flip_direction='horizontal'))
    return samples


TTA_CFG = ConfigDict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)


def views():
    return view(), flipped(view(np.add(BOXES, 1), scores=(0.6, 0.2, 0.1, 0.8)))


def test_under_tta_it_runs_once_after_the_merge(trained, tmp_path):
    def rescored():
        return attach_rescorer(Echo(), trained, sort=False)

    merged = predict(DetTTAModel(module=Echo(), tta_cfg=TTA_CFG), *views())
    inside = accelerated('DetTTAModel', module=rescored(), tta_cfg=TTA_CFG, _scope_='mmdet')
    outside = attach_rescorer(DetTTAModel(module=Echo(), tta_cfg=TTA_CFG), trained, sort=False)
    for model in inside, outside, copy.deepcopy(inside), pickle.loads(pickle.dumps(inside)):
        found = predict(model, *views())
        assert torch.equal(found.bboxes, merged.bboxes)
        assert found.scores.numpy() == pytest.approx(through_a_file(trained, merged, tmp_path))
    assert len(predict(inside, view([], [], []), view([], [], []))) == 0
    assert torch.equal(predict(inside.module, view()).scores, predict(rescored(), view()).scores)


def test_a_view_outside_such_a_model_is_refused_with_the_lines_to_paste(trained):
    model = DetTTAModel(module=attach_rescorer(Echo(), trained), tta_cfg=TTA_CFG)
    with pytest.raises(InputError, match='A flipped view') as refusal:
        predict(model, *views())
    settings = eval(re.search(r'tta_model = (.*\))\. ', str(refusal.value))[1])
    pasted = MODELS.build(ConfigDict(settings, module=model.module))
    assert torch.equal(
        predict(pasted, *views()).scores, predict(accelerate(model), *views()).scores
    )


@pytest.mark.filterwarnings('error')
def test_results_are_plain_lists_however_they_are_read():
    model = attach_thresholds(Echo(), 0.8)

    def lengths(number):
        scores = [0.9] * (number % 4) + [0.1] * (4 - number % 4)
        results = [
            model.test_step(dict(inputs=None, data_samples=view(scores=scores))) for _ in 'ab'
        ]
        assert {type(own) for own in results} == {list}
        return {
            len(sample.pred_instances) for pair in zip(*results, strict=True) for sample in pair
        }

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lengths, range(40))) == [{number % 4} for number in range(40)]


def test_classes_are_matched_by_name(trained):
    names, order = [entry['name'] for entry in CATEGORIES], [2, 0, 1]
    expected = predict(attach_rescorer(Echo(), trained), view())
    labels = [order.index(label) for label in (0, 1, 0, 2)]
    model = attach_rescorer(Echo(), trained)
    assert not torch.equal(predict(model, view(labels=labels)).scores, expected.scores)
    model.dataset_meta = {'classes': [names[place] for place in order]}
    assert torch.equal(predict(model, view(labels=labels)).scores, expected.scores)


def test_a_predict_that_calls_itself_is_rescored_once(trained):
    class OneByOne(Echo):
        def predict(self, inputs, samples, rescale=True):
            if len(samples) == 1:
                return super().predict(inputs, samples)
            return [self.predict(None, [sample])[0] for sample in samples]

    expected = predict(attach_rescorer(Echo(), trained), view())
    assert predict(attach_rescorer(OneByOne(), trained), view() + view()).scores.equal(
        expected.scores
    )


@pytest.mark.parametrize('wrap', [torch.compile, torch.nn.DataParallel])
def test_the_step_goes_to_the_detector_inside_a_wrapper(wrap):
    attach_thresholds(wrap(model := Echo()), 0.8)
    assert len(predict(model, view())) == 1


@pytest.mark.filterwarnings('ignore')
def test_an_exporter_that_would_skip_the_step_is_refused(monkeypatch):
    monkeypatch.setattr('mmdet_asap.hosts.mmdet.settings.is_in_onnx_export', lambda: True)
    monkeypatch.setattr(Echo, 'forward', lambda self, inputs: inputs + 1)  # as mmdeploy rewrites it
    with pytest.raises(InputError, match='cannot be traced'):
        torch.jit.trace(attach_thresholds(Echo(), 0.5), torch.ones(1))


def test_a_pickle_names_one_function_of_ours(trained):
    model = two_scale(Echo, [1], [(0, None)], rescorer=trained, final_score_thr=0.1)
    assert set(re.findall(rb'cmmdet_asap.*\n.*', pickle.dumps(model, 2))) == {
        b'cmmdet_asap\n_new_module'
    }


def test_no_hook_is_set_for_the_whole_process():
    assert not torch.nn.modules.module._global_module_registration_hooks


def test_a_two_scale_detector_is_rescored_after_its_merge(trained, tmp_path):
    def found(model):
        (sample,) = view()
        sample.set_metainfo(dict(img_shape=(200, 300)))
        return model.predict(torch.zeros(1, 3, 200, 300), [sample])[0].pred_instances

    settings = Echo, [1], [(20, 999)], dict(type='nms', iou_threshold=0.5)
    merged = found(two_scale(*settings))
    assert len(merged) == 2
    rescored = found(copy.deepcopy(two_scale(*settings, rescorer=trained, sort_rescored=False)))
    again = attach_rescorer(two_scale(*settings, rescorer=trained), trained, sort=False)
    assert torch.equal(found(again).scores, rescored.scores)
    assert torch.equal(rescored.bboxes, merged.bboxes)
    assert rescored.scores.numpy() == pytest.approx(through_a_file(trained, merged, tmp_path))


def test_no_detections_and_broken_ones(trained):
    model = attach_rescorer(Echo(), trained, sort=False)
    assert len(predict(model, view([], [], []))) == 0
    broken = view([*BOXES, [0, 0, np.nan, 9]], (0.5, 0.9, 0.3, 0.7, 0.25), (0, 1, 0, 2, 0))
    assert predict(model, broken).scores.tolist() == [*predict(model, view()).scores.tolist(), 0.25]


def test_a_detector_of_some_of_the_categories(trained, tmp_path):
    rescorer = Rescorer.load(trained)
    rescorer.detected = [7, 90]
    rescorer.save(tmp_path / 'two.pth')
    two = predict(attach_rescorer(Echo(2), tmp_path / 'two.pth'), view(labels=(0, 1, 0, 1)))
    three = predict(attach_rescorer(Echo(3), trained), view(labels=(0, 2, 0, 2)))
    assert torch.equal(two.scores, three.scores)


def test_a_detector_of_other_classes_is_refused(trained):
    with pytest.raises(InputError, match='has 80 classes, but .* made for 3 other classes'):
        attach_rescorer(Echo(80), trained)
    model = attach_rescorer(Echo(), trained)
    model.dataset_meta = {'classes': ('cat', 'wolf', 'bird')}
    with pytest.raises(InputError, match="has the class 'wolf'"):
        predict(model, view())


@pytest.mark.usefixtures('scratch')
def test_the_demo_gets_the_same_ap_from_a_file_and_inside_the_detector(tmp_path, capsys):
    root = Path(demo.data_root())
    truth = json.loads((root / 'annotations' / 'instances_val2017.json').read_text())

    def part(name, images):
        ids = {image['id'] for image in images}
        objects = [entry for entry in truth['annotations'] if entry['image_id'] in ids]
        return save(tmp_path / name, {**truth, 'images': images, 'annotations': objects})

    def test(name, annotations, *options):
        work = tmp_path / name
        files = [
            f'test_{key}.ann_file={annotations}' for key in ('dataloader.dataset', 'evaluator')
        ]
        files.append(f'test_evaluator.outfile_prefix={work}')
        run_main(['test', DEMO, '--work-dir', work, '--cfg-options', *files, *options])
        return metrics(work)['coco/bbox_mAP'], tmp_path / f'{name}.bbox.json'

    images = truth['images']
    train, val = part('train.json', images[:10]), part('val.json', images[10:16])
    _, results = test('plain', part('both.json', images[:16]))
    given = ['--detections', results, '--work-dir', tmp_path, '--annotations', train]
    run_main(['rescore', 'train', *given, '--val-annotations', val])
    # Whether so few images show a gain is chance, and this test needs new scores.
    path, out = tmp_path / 'rescorer.pth', tmp_path / 'out.json'
    torch.save({**torch.load(path), 'keep_scores': False}, path)
    capsys.readouterr()
    run_main(
        ['rescore', 'apply', path, '--detections', results, '--annotations', val, '--out', out]
    )
    printed = float(re.search(r'([\d.]+) after', capsys.readouterr().out)[1])

    line = dict(type='mmdet_asap.accelerated', base_type='FasterRCNN', rescorer=str(path))
    line['sort_rescored'] = False
    ap, inside = test('inside', val, *(f'model.{key}={value}' for key, value in line.items()))
    assert 100 * ap == pytest.approx(printed, abs=0.056)  # mmdet rounds to 0.1.

    def scores(file, chosen):
        ids = {image['id'] for image in chosen}
        return [e['score'] for e in json.loads(file.read_text()) if e['image_id'] in ids]

    assert scores(inside, images) == pytest.approx(scores(out, images[10:16]), abs=1e-4)
    assert scores(inside, images) != pytest.approx(scores(results, images[10:16]), abs=0.01)

    cfg = Config.fromfile(DEMO)
    cfg.model.update(line)
    inferencer = DetInferencer(cfg, demo.checkpoint('faster_rcnn'), 'cpu', show_progress=False)
    (found,) = inferencer(str(root / 'val2017' / images[10]['file_name']))['predictions']
    assert found['scores'] == pytest.approx(scores(out, images[10:11]), abs=1e-4)
