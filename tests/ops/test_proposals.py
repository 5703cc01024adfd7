import numpy as np
import pytest
import torch

from mmdet_asap.errors import InputError
from mmdet_asap.ops import asap_nms, neighbor_table, rpn_proposals
from tests.ops import inputs, references
from tests.ops.references import array


def assert_follows_the_rule(logits, deltas, tables, shapes, **options):
    result = rpn_proposals(logits, deltas, tables, shapes, **options)
    for i, count in enumerate(result.counts.tolist()):
        maps = [[level[i] for level in levels] for levels in (logits, deltas)]
        boxes, scores, ids = references.proposals(*maps, tables, shapes and shapes[i], **options)
        assert result.anchor_ids[i, :count].tolist() == ids.tolist()
        np.testing.assert_allclose(array(result.boxes[i, :count]), boxes, rtol=1e-5, atol=2e-3)
        np.testing.assert_allclose(array(result.scores[i, :count]), scores, rtol=1e-6, atol=1e-30)
        assert (result.anchor_ids[i, count:] == -1).all()
        assert not result.boxes[i, count:].any() and not result.scores[i, count:].any()
    return result


def scene(device, gamma, batch=1, size=(30, 40), scales=(2, 4, 7, 13, 24)):
    """Smooth maps, on which the best anchors crowd together as they do around real objects."""
    base = inputs.templates(16, scales)
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randn(batch, 1, 6, 8, generator=generator) * 4
    logits = torch.nn.functional.interpolate(coarse, size, mode='bilinear')
    logits = logits + torch.randn(batch, len(base), *size, generator=generator)
    deltas = torch.randn(batch, 4 * len(base), *size, generator=generator) * 0.15
    shapes = [(16 * size[0], 16 * size[1])] * batch
    return [logits.to(device)], [deltas.to(device)], [neighbor_table(base, 16, gamma)], shapes


@pytest.mark.parametrize('seed', range(120))
def test_proposals_follow_the_papers_rule(device, seed):
    arguments, options = inputs.rpn_case(seed, device)
    assert_follows_the_rule(*arguments, **options)


@pytest.mark.parametrize('kept', [300, 2000])
def test_gamma_changes_which_of_12000_candidates_are_kept(device, kept):
    options = {'nms_pre': 12000, 'max_per_img': kept}
    results = [assert_follows_the_rule(*scene(device, gamma), **options) for gamma in (0, 0.6)]
    assert not torch.equal(results[0].anchor_ids, results[1].anchor_ids)


def test_the_work_ends_at_the_limit():
    few, many = (
        rpn_proposals(*scene('cpu', 0.3), max_per_img=kept, _count_work=True).counts[0]
        for kept in (100, 2000)
    )
    assert 100 <= few[0] < many[0] == 1000  # candidates reached, of nms_pre
    assert 0 < few[1] < many[1] < 1000 * 999 / 2  # IoU tests


def test_an_image_gives_the_same_alone_and_in_a_batch_on_any_thread_count(device):
    logits, deltas, tables, shapes = scene(device, 0.3, batch=5)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = rpn_proposals(logits, deltas, tables, shapes)
    finally:
        torch.set_num_threads(threads)
    for i in range(5):
        alone = rpn_proposals([logits[0][i : i + 1]], [deltas[0][i : i + 1]], tables, shapes[:1])
        assert all(torch.equal(one[0], all_[i]) for one, all_ in zip(alone, together, strict=True))


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float64])
def test_any_dtype_gives_the_result_of_its_values_in_fp32(device, dtype):
    logits, deltas, *rest = scene(device, 0.3)
    logits, deltas = logits[0].to(dtype), deltas[0].to(dtype)
    before = logits.clone(), deltas.clone()
    result = rpn_proposals([logits], [deltas], *rest)
    assert all(map(torch.equal, result, rpn_proposals([logits.float()], [deltas.float()], *rest)))
    assert all(map(torch.equal, before, (logits, deltas)))


def test_saturated_scores_are_ranked_by_logit(device):
    logits = torch.tensor([30.0, 50, 40], device=device).reshape(1, 1, 1, 3)
    table = neighbor_table([[0, 0, 8, 8]], 8, 0.3)
    result = rpn_proposals([logits], [logits.new_zeros(1, 4, 1, 3)], [table], None)
    assert result.anchor_ids.tolist() == [[1, 2, 0]]
    assert result.scores.tolist() == [[1, 1, 1]]


def test_scores_never_rise_along_the_result(device):
    steps = torch.arange(100, dtype=torch.int32)
    starts = torch.linspace(-20, 20, 50).view(torch.int32)
    logits = (starts[:, None] + steps).view(torch.float32).reshape(1, 1, 50, 100).to(device)
    maps = [logits], [logits.new_zeros(1, 4, 50, 100)], [neighbor_table([[0, 0, 8, 8]], 8, 0.3)]
    scores = rpn_proposals(*maps, None, nms_pre=-1, max_per_img=-1).scores
    assert scores.shape == (1, 5000)
    assert (scores.diff() <= 0).all()


def test_a_box_clipped_to_no_width_is_dropped_but_uses_its_place(device):
    logits = torch.tensor([1.0, 2, 3], device=device).reshape(1, 1, 1, 3)
    maps = [logits], [logits.new_zeros(1, 4, 1, 3)], [neighbor_table([[0, 0, 8, 8]], 8, 0.3)]
    assert rpn_proposals(*maps, [(8, 16)], nms_pre=2).anchor_ids.tolist() == [[1, -1]]


def test_an_empty_batch_gives_an_empty_result(device):
    logits, deltas, tables, _ = scene(device, 0.3)
    assert rpn_proposals([logits[0][:0]], [deltas[0][:0]], tables, []).boxes.shape == (0, 1000, 4)


@pytest.mark.parametrize(
    ('change', 'cause'),
    [
        (lambda s, d, t, shapes: ([s[0][:, 1:]], d, t, shapes), 'match the anchor generator'),
        (lambda s, d, t, shapes: (s, [d[0][..., 1:]], t, shapes), 'match the anchor generator'),
        (lambda s, d, t, shapes: (s, d, t * 2, shapes), 'one stride for each map'),
        (lambda s, d, t, shapes: (s, d, t, shapes * 2), 'for 2 images'),
        (lambda s, d, t, shapes: ([s[0][0]], d, t, shapes), 'A map has shape'),
        (lambda s, d, t, shapes: ([], [], [], shapes), 'no score maps'),
        (lambda s, d, t, shapes: (s * 17, d * 17, t * 17, shapes), 'pass 1 to 16'),
        (
            lambda s, d, t, shapes: ([s[0][..., :1, :1].expand(1, 15, 2**15, 2**15)], d, t, shapes),
            'past the limit',
        ),
    ],
)
def test_maps_that_do_not_fit_are_refused_in_one_line(device, change, cause):
    with pytest.raises(InputError, match=cause) as caught:
        rpn_proposals(*change(*scene(device, 0.3)))
    assert '\n' not in str(caught.value)


@pytest.mark.parametrize('seed', range(40))
def test_asap_nms_follows_the_papers_rule(device, seed):
    (logits, _, tables, _), options = inputs.rpn_case(seed, 'cpu')
    rng, sizes = np.random.default_rng(seed), [maps.shape[2:] for maps in logits]
    lattices = [references.anchors(t, *size) for t, size in zip(tables, sizes, strict=True)]
    anchors, placed = map(np.concatenate, zip(*lattices, strict=True))
    levels = np.repeat(np.arange(len(tables)), [len(boxes) for boxes, _ in lattices])
    ids = rng.integers(len(anchors), size=inputs.pick(rng, *inputs.SIZES, 700, 700, 700))
    boxes = torch.tensor(anchors[ids] + rng.normal(0, 4, (len(ids), 4)), dtype=torch.float32)
    scores = inputs.scores(rng, len(ids), inputs.pick(rng, *inputs.SCORE_KINDS))
    threshold, limit = options['iou_threshold'], options['max_per_img']

    tensors = [tensor.to(device) for tensor in (boxes, scores, torch.tensor(ids))]
    dets, kept = asap_nms(*tensors, tables, sizes, threshold, limit)

    rivals = references.asap_rivals(anchors[ids], levels[ids], [t.gamma for t in tables])
    eligible = np.where(placed[ids], array(scores), np.nan)
    assert kept.tolist() == references.greedy(array(boxes), eligible, threshold, rivals, limit)
    assert torch.equal(dets.cpu(), torch.cat([boxes, scores[:, None]], 1)[kept.cpu()])


def test_asap_nms_takes_numpy_and_a_single_level():
    table = neighbor_table([[0, 0, 16, 16]], 4, 0.5)
    boxes, scores = np.array([[0.0, 0, 16, 16]] * 3), np.array([3.0, 2, 1])
    _, kept = asap_nms(boxes, scores, np.array([0, 1, 4]), table, (1, 5))
    assert isinstance(kept, np.ndarray) and kept.tolist() == [0, 2]
    with pytest.raises(InputError, match='anchor_ids holds 5'):
        asap_nms(boxes, scores, np.array([0, 1, 5]), table, (1, 5))
