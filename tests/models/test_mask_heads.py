"""Each head whose masks cover the whole picture gives stock's results."""

import pickle

import pytest
import torch
from pycocotools.mask import decode
from torch.utils._pytree import tree_map

from mmdet_asap import accelerate, explain
from mmdet_asap.hosts.mmdet.table import settings_of
from mmdet_asap.hosts.rle import as_rle, rle_masks
from tests.hosts.small_models import PRECISIONS, Calls
from tests.models.mask_models import CONFIGS, NAMES, QUERIES, batch, predict, small

pytestmark = pytest.mark.filterwarnings('error:mmdet_asap runs')

# Each picture's size in the input, and originally: larger, smaller, and of one pixel.
MIXED = ((90, 128), (135, 193)), ((96, 70), (41, 30)), ((64, 64), (1, 1))
ONE = MIXED[:1]
SOLOS = [name for name in NAMES if 'solo' in name]


def assert_same(ours, stock, at_least=1):
    assert len(ours) == len(stock)
    for one, other in zip(ours, stock, strict=True):
        assert set(one.keys()) == set(other.keys())
        if 'pred_panoptic_seg' in other:
            assert_same_pixels(one.pred_panoptic_seg.sem_seg, other.pred_panoptic_seg.sem_seg)
        mine, theirs = one.pred_instances, other.pred_instances
        assert set(mine.keys()) == set(theirs.keys()) and len(mine) == len(theirs) >= at_least
        assert_same_pixels(mine.masks, theirs.masks)
        for key in set(theirs.keys()) - {'masks'}:
            torch.testing.assert_close(mine[key], theirs[key], rtol=1e-5, atol=3e-4)


def assert_same_pixels(ours, stock):
    assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
    assert (ours != stock).sum() <= 2 + 2e-5 * stock.numel()  # within rounding of the threshold


def run_ours(model, *arguments):
    """The results, and the names of our ops that made them."""
    with Calls() as calls:
        results = predict(model, *arguments)
    return results, {name.split('.')[1] for name, _ in calls.calls if 'mmdet_asap' in name}


def with_options(name, **options):
    stock = small(name)
    for module in stock.modules():
        if getattr(module, 'test_cfg', None):
            module.test_cfg.update(options)
    return accelerate(pickle.loads(pickle.dumps(stock))), stock


@pytest.mark.parametrize('rescale', [True, False])
@pytest.mark.parametrize('name', NAMES)
def test_a_padded_batch_of_mixed_sizes_equals_stock(name, rescale):
    expected = predict(small(name), MIXED, rescale)
    results, ops = run_ours(pickle.loads(pickle.dumps(accelerate(small(name)))), MIXED, rescale)
    assert_same(results, expected)
    shares = expected[0].pred_instances.masks.float().mean((1, 2))
    assert ((shares > 0.02) & (shares < 0.98)).sum() >= 3
    if name in QUERIES:
        assert len(expected[0].pred_panoptic_seg.sem_seg.unique()) >= 3
    own = {'pack_masks', 'mask_overlaps'} if name in SOLOS else {'dense_detections'}
    assert ops >= {'resize_masks', *({'assign_pixels'} if name in QUERIES else own)}


@pytest.mark.parametrize('name', ['rtmdet_ins', 'condinst', 'solov2', 'mask2former'])
def test_an_input_of_one_pixel_equals_stock(name):
    ours, stock = with_options(name)
    sizes = ((1, 1), (1, 1)), ((64, 64), (3, 5))
    assert_same(predict(ours, sizes), predict(stock, sizes), at_least=0)


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        *((name, dict(score_thr=1.0)) for name in CONFIGS),
        ('solov2', dict(mask_thr=1.0)),
        ('solov2', dict(filter_thr=1.0)),
        ('mask2former', dict(max_per_image=0, object_mask_thr=1.0)),
    ],
)
def test_no_detection_equals_stock(name, options):
    ours, stock = with_options(name, **options)
    if name == 'mask2former':  # stock cannot flatten no masks
        (found,) = predict(ours, ONE)
        assert found.pred_instances.masks.shape == (0, 135, 193)
        assert found.pred_panoptic_seg.sem_seg.unique().tolist() == [80]
        return
    results = predict(ours, MIXED[:2])
    assert_same(results, predict(stock, MIXED[:2]), at_least=0)
    assert not any(len(sample.pred_instances) for sample in results)


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('solov2', dict(kernel='linear')),
        ('solov2', dict(nms_pre=-1, max_per_img=-1, filter_thr=-1, mask_thr=0.7, sigma=0.5)),
        ('solov2', dict(nms_pre=1, max_per_img=10**9)),
        ('rtmdet_ins', dict(nms=dict(type='soft_nms', iou_threshold=0.3), nms_pre=5)),
        ('mask2former', dict(filter_low_score=False, iou_thr=0.3)),
    ],
)
def test_other_settings_equal_stock(name, options):
    ours, stock = with_options(name, **options)
    assert_same(predict(ours, ONE), predict(stock, ONE))


@pytest.mark.parametrize('name', ['rtmdet_ins', 'condinst', 'solov2', 'mask2former'])
def test_rle_holds_the_pixels(name):
    model = accelerate(small(name))
    pixels = predict(model, MIXED)
    with rle_masks(model):
        results, ops = run_ours(model, MIXED)
    assert 'resize_masks_rle' in ops and 'resize_masks' not in ops
    for one, other in zip(results, pixels, strict=True):
        assert one.pred_instances.masks == as_rle(other.pred_instances.masks)
        assert one.pred_instances.scores.equal(other.pred_instances.scores)
    assert decode(results[0].pred_instances.masks).any()


@pytest.mark.parametrize('network', PRECISIONS)
@pytest.mark.parametrize('name', ['rtmdet_ins', 'condinst', 'solo', 'solov2'])
def test_packed_layers_give_the_same_masks(name, network):
    model = accelerate(small(name), network=network)
    assert all(row.ours and not row.reason for row in explain(model))
    (found,), ops = run_ours(model, ONE)
    ours, stock = found.pred_instances, predict(small(name), ONE)[0].pred_instances
    agreement = (ours.masks[:, None] == stock.masks[:3]).float().mean((2, 3)).amax(0)
    assert 'resize_masks' in ops and ours.scores.dtype == torch.float32
    assert agreement.median() > (0.999 if network == 'fp32' else 0.9)


@pytest.mark.parametrize('name', ['rtmdet_ins', 'solov2', 'mask2former'])
@torch.no_grad()
def test_padded_stays_on_another_device(name, lazy, monkeypatch):
    monkeypatch.setattr('mmdet_asap.stages.dense.lacks_kernel', lambda *_: False)  # as on CUDA
    call, (outputs, sizes) = padded_call(name, ONE)
    found = call(tree_map(lambda x: x.to(lazy), outputs), sizes)
    assert {own.device for own in found} == {lazy}
    expected = call(outputs, sizes)
    torch.testing.assert_close([own.cpu() for own in found], list(expected), rtol=1e-4, atol=1e-3)


def test_a_users_override_is_run_with_the_maps_that_it_expects():
    def post_process(logits, maps):
        sizes.append(maps.shape[1:])
        return type(fusion).instance_postprocess(fusion, logits, maps)

    model, sizes = accelerate(small('mask2former')), []
    fusion = model.panoptic_fusion_head
    fusion.instance_postprocess = post_process
    with pytest.warns(UserWarning, match='instance_postprocess was replaced'):
        assert_same(predict(model, ONE), predict(small('mask2former'), ONE))
    assert sizes == [ONE[0][1]]


@torch.no_grad()
def padded_call(name, sizes):
    """A head's `padded` as a function of its raw outputs, and those for some pictures."""
    model = accelerate(small(name))
    data = model.data_preprocessor(batch(*sizes))
    maps = model.extract_feat(data['inputs'])
    if name in QUERIES:
        head, layers = model.panoptic_fusion_head, model.panoptic_head(maps, data['data_samples'])
        outputs = tuple(own[-1] for own in layers)
    else:
        head = model.mask_head if name in SOLOS else model.bbox_head
        outputs = head(maps)
    settings = settings_of(head, head.test_cfg)

    def call(outputs, sizes):
        if name != 'condinst':
            found, maps = head.padded(outputs, sizes, settings)
            return *found, maps
        found, *networks = head.padded(outputs[:-1], sizes, settings)
        masks = model.mask_head
        return *found, masks.padded((outputs[-1], *networks), settings_of(masks, masks.test_cfg))

    if name == 'condinst':
        outputs = *outputs, model.mask_head.mask_feature_head(maps)
    return call, (outputs, torch.tensor([own for own, _ in sizes]).float())


@pytest.mark.skipif(torch.__version__ < '2.6', reason='export needs a newer torch')
@pytest.mark.parametrize('name', ['rtmdet_ins', 'condinst', 'solov2', 'mask2former'])
@torch.no_grad()
def test_a_graph_of_padded_serves_other_pictures(name):
    call, inputs = padded_call(name, MIXED[:2])

    class Padded(torch.nn.Module):
        def forward(self, *inputs):
            return call(*inputs)

    graph = torch.export.export(Padded(), inputs, strict=False).module()
    outputs, sizes = tree_map(lambda x: x.flip(0) * 0.9, inputs)
    found, expected = graph(outputs, sizes), call(outputs, sizes)
    assert found[3].equal(expected[3]) and expected[3].min() > 0
    for image, count in enumerate(expected[3]):
        for part in (0, 1, 2, 4):
            torch.testing.assert_close(found[part][image, :count], expected[part][image, :count])
