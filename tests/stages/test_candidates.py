import math

import pytest
import torch

from mmdet_asap.stages.candidates import logit_threshold, search_best_first
from mmdet_asap.stages.results import Kept

CPU = torch.device('cpu')


@pytest.mark.parametrize('score_thr', [0, 1e-4, 0.001, 0.05, 0.3, 0.5, 0.99, 0.9999999])
def test_logit_threshold_splits_neighbouring_floats_as_the_sigmoid_does(score_thr):
    threshold = logit_threshold(score_thr, CPU)
    logits = (torch.tensor(threshold).view(torch.int32) + torch.arange(-512, 512).int()).view(
        torch.float32
    )
    passed = logits.sigmoid() > score_thr
    assert torch.equal(logits > threshold, passed)
    assert 0 < passed.sum() < len(logits)


def test_logit_threshold_outside_the_sigmoid():
    assert logit_threshold(-1, CPU) == -math.inf
    assert logit_threshold(1, CPU) == math.inf


def best_of_every(step, limit, depths):
    """Stands in for an NMS that keeps one candidate in `step`."""

    def decode_and_nms(image, candidates):
        depths.append(max(candidates.counts))
        scores = candidates.scores[candidates.indices % step == 0]
        return Kept(None, scores.sort(descending=True).values[:limit], None)

    return decode_and_nms


@pytest.mark.parametrize(
    ('step', 'most', 'expected_depths'),
    [
        (1, None, [1000]),
        (100, None, [1000, 8000]),
        (100, 1500, [1000, 1500]),
        (100, 300, [300]),
        (5000, None, [1000, 8000, 20000]),
    ],
)
def test_goes_deeper_only_when_needed(step, most, expected_depths):
    torch.manual_seed(0)
    maps = [torch.rand(2, 1, 1, 20000), torch.rand(2, 1, 1, 500)]
    depths = []
    decode_and_nms = best_of_every(step, 50, depths)
    results = search_best_first(maps, decode_and_nms, threshold=0, most=most, limit=50)
    assert depths == expected_depths * 2
    for image, result in enumerate(results):
        tops = [level[image].flatten().sort(descending=True) for level in maps]
        kept = torch.cat([scores[:most][index[:most] % step == 0] for scores, index in tops])
        assert torch.equal(result.scores, kept.sort(descending=True).values[:50])


def test_a_full_result_is_not_enough_if_a_level_was_cut_above_it():
    maps = [torch.linspace(0.9, 0.8, 3000).view(1, 1, 1, -1), torch.rand(1, 1, 1, 900) / 2]
    decode_and_nms = best_of_every(300, 5, [])
    (result,) = search_best_first(maps, decode_and_nms, threshold=0, most=None, limit=5)
    assert torch.equal(result.scores, maps[0].flatten()[:1500:300])
