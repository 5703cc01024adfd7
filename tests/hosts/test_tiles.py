"""`merge_results_by_nms`."""

import copy

import mmcv.ops
import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

from mmdet_asap import merge_results_by_nms
from mmdet_asap.errors import InputError
from mmdet_asap.measure.nms import tiles
from mmdet_asap.measure.nms.bench import Bench
from tests.ops import references

MERGE = dict(type='nms', iou_threshold=0.5, overlap='smaller', merge=True)
SCENE = tiles.tiled_scene(600, 3, seed=0)


def tile(boxes, scores, **fields):
    found = InstanceData(bboxes=torch.tensor(boxes).float().view(-1, 4), **fields)
    found.scores, found.labels = torch.tensor(scores), torch.zeros(len(scores)).long()
    return DetDataSample(pred_instances=found, metainfo=dict(img_path='a.png'))


@pytest.mark.parametrize('kind', ['nms', 'soft_nms'])
def test_mmdetections_options_give_its_result(kind):
    samples, offsets, shape = tiles._as_samples(*SCENE)
    before, cfg = copy.deepcopy(samples), dict(type=kind, iou_threshold=0.25)
    found = merge_results_by_nms(samples, offsets, shape, cfg).pred_instances
    _, kept = mmcv.ops.batched_nms(*SCENE[:3], cfg)
    for key, whole in zip(('bboxes', 'scores', 'labels'), SCENE, strict=False):
        assert torch.equal(found.get(key), whole[kept])
    for sample, earlier in zip(samples, before, strict=True):
        assert torch.equal(sample.pred_instances.bboxes, earlier.pred_instances.bboxes)


def test_merging_gives_the_plain_rules_result():
    found = merge_results_by_nms(*tiles._as_samples(*SCENE), MERGE).pred_instances
    kept, grown = references.matched(*(x.numpy() for x in SCENE[:3]), [0.5] * 3, 'smaller', True)
    assert found.bboxes.tolist() == grown and torch.equal(found.scores, SCENE[1][kept])
    assert len(kept) < 500


def test_merging_gives_sahis_result():
    pytest.importorskip('sahi')
    ours, theirs = tiles._merge(*SCENE[:3]), tiles._sahi_merge(*SCENE[:3])()
    assert sorted(tiles._fingerprints(ours).tolist()) == sorted(
        tiles._fingerprints(theirs).tolist()
    )


@pytest.mark.parametrize('merge', [False, True])
def test_masks_and_other_fields_follow_their_boxes(merge):
    left, right = torch.zeros(2, 1, 10, 10, dtype=torch.bool)
    left[0, 2:6, 5:], right[0, 2:6, :7] = True, True
    results = [
        tile([[5, 2, 10, 6]], [0.9], masks=left, names=['left']),
        tile([[0, 2, 7, 6]], [0.8], masks=right, names=['right']),
        tile([], [], masks=left[:0], names=[]),
    ]
    cfg = dict(MERGE, merge=merge)
    merged = merge_results_by_nms(results, [(0, 0), (6, 0), (0, 6)], (16, 14), cfg)
    found, end = merged.pred_instances, 13 if merge else 10
    expected = torch.zeros(1, 16, 14, dtype=torch.bool)
    expected[0, 2:6, 5:end] = True
    assert found.bboxes.tolist() == [[5, 2, end, 6]] and torch.equal(found.masks, expected)
    assert found.names == ['left'] and merged.img_path == 'a.png'


def test_tiles_with_nothing_in_them():
    merged = merge_results_by_nms([tile([], [])] * 2, [(0, 0), (5, 0)], (9, 14), MERGE)
    assert merged.pred_instances.bboxes.shape == (0, 4)
    results = [tile([], []), tile([[0, 0, 5, 5]], [0.5])]
    results[0].pred_instances.labels = torch.zeros(0)  # as SOLOv2 gives them
    merged = merge_results_by_nms(results, [(0, 0), (5, 0)], (9, 14), MERGE)
    assert merged.pred_instances.labels.dtype == torch.int64


def test_bad_input_is_refused():
    one = tile([[0, 0, 5, 5]], [0.5], masks=torch.ones(1, 9, 9).bool())
    for results, offsets, shape, cause in (
        ([one, one], [(0, 0)], (9, 9), '2 results and 1 offsets'),
        ([DetDataSample()], [(0, 0)], (9, 9), 'no pred_instances'),
        ([one], [(0, 0, 9, 9)], (9, 9), 'offset'),
        ([one], [(0, 0)], (10**6, 10**6), '16 GiB'),
        ([one, tile([[0, 0, 5, 5]], [0.5])], [(0, 0)] * 2, (9, 9), 'some tiles have masks'),
    ):
        with pytest.raises(InputError, match=cause):
            merge_results_by_nms(results, offsets, shape, MERGE)


def test_the_benchmarks_cases_have_work_to_do_and_agree():
    cases = list(tiles.tiles(Bench([], [], 0, [1500], [], torch.device('cpu'))))
    assert [case.facts['boxes'] for case in cases] == [105] + [1050] * 4
    for case in cases:
        results = [sorted(case.read(calls[0]()).tolist()) for calls in case.rivals.values()]
        assert 0 < len(results[0]) < case.facts['boxes'] and results[0] == results[-1], case.name
