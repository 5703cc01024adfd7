"""`attach_rescorer` on Detectron2 and torchvision."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import GeneralizedRCNNWithTTA

from mmdet_asap import accelerate
from mmdet_asap.errors import InputError
from mmdet_asap.rescoring import PairwiseRescorer, attach_rescorer, attach_thresholds
from mmdet_asap.rescoring.batches import make_batch
from mmdet_asap.rescoring.rescorer import Rescorer
from tests.other_hosts.detectors import (
    as_fields,
    assert_same,
    config,
    inputs,
    losses,
    pictures,
    predict,
    stock,
    stock_results,
)


def saved(folder, ids):
    """A rescorer whose categories have these ids, and in which each class counts differently."""
    torch.manual_seed(len(ids))
    network = PairwiseRescorer(len(ids)).eval()
    for weight in network.parameters():
        weight.data.normal_(std=0.2)
    settings = dict(type='PairwiseRescorer', num_classes=len(ids))
    rescorer = Rescorer(network, settings, {i: str(i) for i in ids}, ids, {}, False)
    rescorer.save(folder / 'rescorer.pth')
    return rescorer, folder / 'rescorer.pth'


@pytest.mark.parametrize(
    ('name', 'ids', 'id_of_label'),
    [
        ('d2_mask_fpn', [7, 2, 30, 4, 9], [2, 4, 7, 9, 30]),
        ('d2_retinanet', [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),
        ('tv_faster', [5, 1, 3], [None, 1, None, 3, None, 5]),
        ('tv_ssd', [7, 2, 30, 4, 9], [None, 2, 4, 7, 9, 30]),
        ('tv_fcos', [1, 2, 3, 4, 5], [None, 1, 2, 3, 4, 5]),
        ('tv_retinanet', [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 6]),
    ],
)
def test_scores_are_the_rescorers_for_each_labels_category(name, ids, id_of_label, tmp_path):
    rescorer, path = saved(tmp_path, ids)
    model = attach_rescorer(stock(name), path)
    attach_rescorer(model, path, sort=False)  # the second replaces the first
    given = inputs(model, pictures())
    for ours, theirs, image in zip(predict(model), stock_results(name), given, strict=True):
        size = image.shape[:0:-1] if name.startswith('tv') else (image['width'], image['height'])
        categories = [id_of_label[label] for label in theirs['labels']]
        rows = [row for row, key in enumerate(categories) if key]
        boxes, scores = theirs['boxes'].double().numpy()[rows], theirs['scores'].double().numpy()
        boxes[:, 2:] -= boxes[:, :2]
        labels = np.array([ids.index(categories[row]) for row in rows])
        batch = make_batch(boxes, scores[rows], labels, np.array([len(rows)]), np.array([size]))
        scores[rows] = rescorer.score_batch(batch)
        np.testing.assert_allclose(ours['scores'], scores, atol=1e-6)
        assert not torch.allclose(ours['scores'], theirs['scores'])
        assert torch.equal(ours['boxes'], theirs['boxes'])


@pytest.mark.parametrize('name', ['d2_faster_fpn', 'tv_faster'])
def test_a_rescored_model_copies_pickles_and_trains(name, tmp_path):
    model = accelerate(attach_rescorer(stock(name), saved(tmp_path, [1, 2, 3, 4, 5])[1]))
    expected = predict(model)
    assert not torch.allclose(expected[0]['scores'], stock_results(name)[0]['scores'], atol=0.01)
    assert list(model.state_dict()) == list(stock(name).state_dict())
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(predict(clone), expected)
    assert losses(model) == losses(stock(name))


@pytest.mark.parametrize(('name', 'first_label'), [('d2_mask_fpn', 0), ('tv_faster', 1)])
def test_sorting_and_thresholds(name, first_label, tmp_path):
    path = saved(tmp_path, [1, 2, 3, 4, 5])[1]
    plain = predict(attach_rescorer(stock(name), path, sort=False))
    middle = float(plain[0]['scores'].median())
    floors = torch.tensor([middle, 0, 1, middle, middle])
    model = attach_thresholds(attach_rescorer(stock(name), path), floors)
    for ours, theirs in zip(predict(model), plain, strict=True):
        rows = theirs['scores'].argsort(descending=True, stable=True)
        rows = rows[theirs['scores'][rows] > floors[theirs['labels'][rows] - first_label]]
        assert 0 < len(rows) < len(theirs['scores'])
        assert all(torch.equal(ours[key], values[rows]) for key, values in theirs.items())
    with pytest.raises(InputError, match='has 6 values for 5 classes'):
        attach_thresholds(model, [0.5] * 6)


@pytest.mark.parametrize(('name', 'first_label'), [('d2_faster_fpn', 0), ('tv_faster', 1)])
def test_thresholds_are_matched_to_labels_by_id(name, first_label, tmp_path):
    by_id = {7: 1.0, 2: 0.0, 30: 1.0, 4: 1.0, 9: 0.0}
    rows = [dict(id=key, name=f'class {key}', threshold=own) for key, own in by_id.items()]
    (tmp_path / 'thresholds.json').write_text(json.dumps(dict(classes=rows)))
    expected = predict(attach_thresholds(stock(name), [0.0, 1, 1, 0, 1]))
    assert set(torch.cat([e['labels'] for e in expected]).tolist()) <= {
        first_label,
        first_label + 3,
    }
    for given in (by_id, tmp_path / 'thresholds.json'):
        assert_same(predict(attach_thresholds(stock(name), given)), expected)
    with pytest.raises(InputError, match='use ids as keys'):
        attach_thresholds(stock(name), dict.fromkeys('abcde', 0.5))
    model = attach_rescorer(stock(name), saved(tmp_path, list(by_id))[1])
    with pytest.raises(InputError, match='a list of thresholds is ambiguous'):
        attach_thresholds(model, list(by_id.values()))


@torch.no_grad()
def test_inference_rescores_too_and_a_tta_model_after_its_merge(tmp_path):
    path, name = saved(tmp_path, [1, 2, 3, 4, 5])[1], 'd2_mask_fpn'
    model = attach_rescorer(stock(name), path)
    given = inputs(model, pictures())
    assert_same(list(map(as_fields, model.inference(given))), predict(model))

    cfg = config(name, **{'TEST.AUG.MIN_SIZES': (160,), 'TEST.AUG.MAX_SIZE': 300})
    given = [dict(image=(pictures()[0] * 255).byte(), height=203, width=290)]
    expected = model.finish(GeneralizedRCNNWithTTA(cfg, stock(name))(given))
    around = GeneralizedRCNNWithTTA(cfg, model)
    with pytest.raises(InputError, match='call mmdet_asap.accelerate on it'):
        copy.deepcopy(around)(given)
    for tta in accelerate(around), attach_rescorer(GeneralizedRCNNWithTTA(cfg, stock(name)), path):
        assert_same(list(map(as_fields, tta(given))), list(map(as_fields, expected)))


def test_a_default_predictor_takes_one(tmp_path):
    predictor = DefaultPredictor(config('d2_faster_fpn'))
    predictor.model.load_state_dict(stock('d2_faster_fpn').state_dict())
    image = (pictures()[0] * 255).permute(1, 2, 0).numpy()
    before = predictor(image)['instances'].scores
    assert attach_rescorer(predictor, saved(tmp_path, [1, 2, 3, 4, 5])[1]) is predictor
    assert not torch.allclose(predictor(image)['instances'].scores, before)


@pytest.mark.parametrize('name', ['d2_retinanet', 'tv_faster', 'tv_retinanet'])
def test_other_classes_are_refused(name, tmp_path):
    with pytest.raises(InputError, match='has 5 classes, but .* was made for 2 other classes'):
        attach_rescorer(stock(name), saved(tmp_path, [1, 2])[1])


def test_what_would_lose_the_rescorer_is_refused(tmp_path):
    path = saved(tmp_path, [1, 2, 3, 4, 5])[1]
    with pytest.raises(InputError, match='Attach the rescorer to a detector'):
        attach_rescorer(stock('tv_ssd').backbone, path)
    model = attach_rescorer(stock('tv_ssd'), path)
    with pytest.raises(InputError, match='cannot be traced or scripted'):
        torch.jit.script(model)
    with pytest.raises(InputError, match='cannot be traced or scripted'):
        torch.jit.trace(model, (pictures(),))
