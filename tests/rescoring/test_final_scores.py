"""Sorting, thresholds and the log, inside a detector."""

import copy
import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmdet.models import DetTTAModel
from mmengine import ConfigDict

from mmdet_asap import ASAPHook, accelerate, accelerated, two_scale
from mmdet_asap.errors import InputError
from mmdet_asap.rescoring import attach_rescorer, attach_thresholds
from tests.rescoring.test_detector import BOXES, Echo, predict, view


def rows(found):
    return torch.column_stack([found.bboxes, found.scores, found.labels]).tolist()


def above(all_rows, floors):
    kept = [row for row in all_rows if row[4] > floors[int(row[5])]]
    assert 0 < len(kept) < len(all_rows)
    return kept


@pytest.fixture
def rescored(trained):
    return rows(predict(attach_rescorer(Echo(), trained, sort=False), view()))


@pytest.fixture
def floors(rescored):
    """They drop the weaker detection of class 0, and class 2's by a tie."""
    return [(rescored[0][4] + rescored[2][4]) / 2, 0.0, rescored[3][4]]


def test_the_best_new_scores_come_first(trained, rescored):
    assert [row[:4] for row in rescored] == BOXES
    ranked = rows(predict(attach_rescorer(Echo(), trained), view()))
    assert ranked == sorted(rescored, key=lambda row: -row[4]) != rescored


def test_thresholds_act_on_the_new_scores_whichever_comes_first(trained, rescored, floors):
    first = attach_rescorer(attach_thresholds(Echo(), floors), trained, sort=False)
    last = attach_thresholds(attach_rescorer(Echo(), trained, sort=False), floors)
    for model in first, last, copy.deepcopy(last), pickle.loads(pickle.dumps(last)):
        assert rows(predict(model, view())) == above(rescored, floors)
    assert len(predict(last, view([], [], []))) == 0
    assert rows(predict(attach_thresholds(last, None), view())) == rescored


def test_thresholds_need_no_rescorer():
    own = rows(predict(Echo(), view()))
    for given, each in ([0.4, 0.95, 0.1], [0.4, 0.95, 0.1]), (0.5, [0.5] * 3):
        assert rows(predict(attach_thresholds(Echo(), given), view())) == above(own, each)


def test_each_form_of_config_takes_the_options(trained, rescored, floors):
    options = dict(rescorer=trained, final_score_thr=floors)
    runner = SimpleNamespace(model=Echo())
    ASAPHook(**options).before_run(runner)
    expected = sorted(above(rescored, floors), key=lambda row: -row[4])
    for model in runner.model, accelerated(Echo, **options):
        assert rows(predict(model, view())) == expected
    model, (sample,) = two_scale(Echo, [1], [(0, None)], {'iou_threshold': 1}, **options), view()
    sample.set_metainfo(dict(img_shape=(200, 300)))
    assert rows(model.predict(torch.zeros(1, 3, 200, 300), [sample])[0].pred_instances) == expected


def test_under_tta_they_wait_for_the_merge(trained):
    def merged(detector):
        settings = ConfigDict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
        views = view(), view(np.add(BOXES, 1), scores=(0.6, 0.2, 0.1, 0.8))
        return rows(predict(accelerate(DetTTAModel(module=detector, tta_cfg=settings)), *views))

    plain = merged(attach_rescorer(Echo(), trained))
    floor = sorted(row[4] for row in plain)[1] - 1e-4
    ours = merged(attach_thresholds(attach_rescorer(Echo(), trained), floor))
    assert ours == sorted(above(plain, [floor] * 3), key=lambda row: -row[4])


def test_a_refusal_changes_nothing(trained, rescored, tmp_path):
    model = attach_rescorer(Echo(), trained, sort=False)
    with pytest.raises(InputError, match='final_score_thr has 2 values for 3 classes'):
        attach_thresholds(model, [0.9, 0.9])
    with pytest.raises(InputError, match='Cannot read'):
        attach_rescorer(model, tmp_path / 'absent.pth', sort=True)
    assert rows(predict(model, view())) == rescored
    for option in ('final_score_thr', 'sort_rescored'):
        with pytest.raises(InputError, match=option):
            ASAPHook(**{option: 'high'})


def test_attaching_is_logged(trained, tmp_path, monkeypatch):
    lines, model = [], Echo()
    monkeypatch.setattr('mmdet_asap.acceleration.log', lambda *given: lines.append(given))
    torch.save({**torch.load(trained), 'keep_scores': True}, tmp_path / 'idle.pth')
    for path in trained, tmp_path / 'idle.pth':
        attach_rescorer(model, path)
    (first,), (second, warns) = lines
    assert f'rescoring with {trained}' in first and 'idle.pth changes no score' in second
    assert warns


def test_a_detector_without_instances_is_named(monkeypatch):
    monkeypatch.setattr(Echo, 'predict', lambda self, inputs, samples: samples)
    with pytest.raises(InputError, match='Echo predicts no instances'):
        attach_thresholds(Echo(), 0.5).predict(None, view())


def test_a_predict_that_would_skip_the_step_is_refused():
    model = Echo()
    model.predict = print
    with pytest.raises(InputError, match='predict was replaced on the instance'):
        attach_thresholds(model, 0.5)


def test_thresholds_by_name_follow_the_detectors_names(tmp_path):
    by_name, path = dict(cat=0.4, dog=0.95, bird=0.1), tmp_path / 'thresholds.json'
    entries = [dict(id=len(name), name=name, threshold=own) for name, own in by_name.items()]
    entries[1]['id'] = 9
    path.write_text(json.dumps(dict(classes=entries)), 'utf-8-sig')
    own = rows(predict(Echo(), view()))
    assert rows(predict(attach_thresholds(Echo(), path), view())) == above(own, [0.4, 0.95, 0.1])
    with pytest.raises(InputError, match='does not know those of its classes'):
        predict(attach_thresholds(Echo(), by_name), view())
    for given in by_name, str(path):
        model = attach_thresholds(Echo(), given)
        model.dataset_meta = dict(classes=['dog', 'bird', 'cat'])
        assert rows(predict(model, view())) == above(own, [0.95, 0.1, 0.4])
        model.dataset_meta = dict(classes=['dog', 'bird', 'wolf'])
        with pytest.raises(InputError, match="has the class 'wolf'"):
            predict(model, view())
