"""tune's decisions, on made-up detectors and a made-up clock."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from mmdet_asap.measure import timing
from mmdet_asap.measure.advice import Budget
from mmdet_asap.measure.scoring import Detections
from mmdet_asap.measure.tune.search import Candidate, Search, claim
from mmdet_asap.measure.tune.settings import Setting

BOXES = np.array([[30 * i, 0, 30 * i + 20, 20] for i in range(4)], 'f')
OBJECTS = [dict(bbox=box.tolist(), bbox_label=0) for box in BOXES]


@pytest.fixture
def world(monkeypatch):
    """Starts a search, in which stock takes a second and its exact form half of that."""
    now = [0.0]
    monkeypatch.setattr('mmdet_asap.measure.tune.search._TURNS', (5, 5))
    monkeypatch.setattr(timing, 'clock', lambda _: now[0])

    class MadeUp(Candidate):
        def __init__(self, network, seconds, misses=lambda index: 0, proposals=None):
            super().__init__(str(network), Setting(network, proposals), world.config, None)
            self.seconds, self.misses = seconds, misses

        def load(self, index):
            def detect():
                now[0] += self.seconds
                return index

            return detect

        def read(self, index):
            scores = 0.9 - index / 1000 - np.arange(4) / 10_000
            return Detections(np.column_stack([BOXES, scores, [0] * 4])[self.misses(index) :])

    def world(pictures=99, budget=0.3, seconds=1e5, objects=OBJECTS, fp32=lambda index: 0):
        info = dict(instances=objects, img_path='')
        dataset = SimpleNamespace(metainfo={}, get_data_info=lambda _: info)
        world.config = SimpleNamespace(
            cfg={}, dataset=dataset, images=pictures, truth=None, device=torch.device('cpu')
        )
        search = world.search = Search(world.config, Budget(budget, 95), seconds)
        search.begin(MadeUp('stock', 1), MadeUp(None, 0.9), [MadeUp('fp32', 0.5, fp32)])
        return search

    def pick(*rivals):
        search, world.rivals = world.search, [MadeUp(*own) for own in rivals]
        return search.pick(search.reference, search.time(search.reference, world.rivals), 1)

    world.pick = pick
    return world


def test_the_fastest_that_keeps_the_budget_wins_and_the_others_stop_early(world):
    search = world()
    best = world.pick(('slow', 0.6), ('fair', 0.3), ('good', 0.2), ('bad', 0.1, lambda _: 1))
    slow, fair, good, bad = world.rivals
    assert best is good and best.speed_up == pytest.approx(5)
    assert claim(best).endswith('0.00 +/- 0.00 points of mAP on 64 pictures that did not choose it')
    assert (bad.verdict, bad.loss.value) == ('loses too much', pytest.approx(25, abs=1))
    assert slow.loss is None and fair.loss is None
    assert not set(search.confirming) & {*bad.results, *fair.results, *slow.results}


def test_after_a_failure_only_milder_settings_are_scored(world):
    world()
    same, bad = (lambda _: 0), (lambda _: 1)
    best = world.pick(('a', 0.3, same, 500), ('b', 0.2, bad, 300), ('c', 0.2, same, 100))
    assert best.name == 'a' and world.rivals[2].loss is None


def test_a_loss_that_only_fresh_pictures_show_is_caught(world):
    search = world()
    best = world.pick(('lucky', 0.1, lambda index: int(index in search.confirming)), ('good', 0.2))
    assert best.name == 'good' and world.rivals[0].verdict == 'loses too much'


def test_a_loss_that_only_all_pictures_show_is_the_one_reported(world):
    search = world(budget=0.3)
    assert world.pick(('lossy', 0.1, lambda i: int(i == search.screening[0]))) is search.reference
    (lossy,) = world.rivals
    assert lossy.verdict == 'loses too much' and lossy.loss.value > 0.3 and lossy.pictures > 64


def test_a_loss_within_the_budget_is_taken_and_stated(world):
    search = world(budget=5)
    best = world.pick(('lossy', 0.1, lambda index: int(index in search.confirming[::16])))
    assert best.holds and 1 < best.loss.value < 3 and 0.5 < best.loss.margin < 3


def test_a_loss_whose_margin_dwarfs_the_budget_is_not_taken(world):
    search = world()
    odd = lambda index: index in search.confirming[::2]  # noqa: E731
    search.reference.misses = lambda index: int(index in search.confirming and not odd(index))
    assert world.pick(('erratic', 0.1, lambda index: int(odd(index)))) is search.reference
    (erratic,) = world.rivals
    assert erratic.verdict == 'too few pictures to tell' and erratic.loss.value < 0.3


@pytest.mark.parametrize(
    ('limit', 'verdict'), [(dict(pictures=40), 'few pictures'), (dict(seconds=36), 'little time')]
)
def test_without_enough_pictures_only_stocks_detections_are_taken(world, limit, verdict):
    search = world(**limit)
    best = world.pick(('bf16', 0.1))
    assert best.name == 'fp32' and claim(best).endswith("with stock's detections")
    assert world.rivals[0].verdict == f'too {verdict} to tell' and search.spent() < 1.02


def test_a_packed_form_with_other_detections_is_no_reference(world):
    assert world(fp32=lambda _: 1).reference.setting == Setting()


def test_without_labels_it_judges_by_agreement(world):
    world(objects=[])
    best = world.pick(('good', 0.2), ('bad', 0.1, lambda _: 1))
    assert best.name == 'good' and 'percent of the confident detections' in claim(best)


def test_a_candidate_that_fails_is_named_and_passed_over(world):
    def fail(_):
        raise RuntimeError('Wrong size')

    world()
    assert world.pick(('broken', 0.1, fail), ('good', 0.2)).name == 'good'
    assert world.rivals[0].verdict == 'fails (RuntimeError: Wrong size)'
