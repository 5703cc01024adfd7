import numpy as np
import pytest
import torch

import mmdet_asap
from mmdet_asap.engine.configs import load_config
from mmdet_asap.rescoring import PairwiseRescorer, contextual, features
from mmdet_asap.rescoring.base import build_network
from mmdet_asap.rescoring.batches import make_batch

# Millions of parameters with 80 classes, as the paper's Table 7 prints them.
TABLE_7 = {
    'attention': 0.1,
    'lstm': 1.4,
    'bilstm': 3.9,
    'lstm_attention': 1.5,
    'bilstm_attention': 4.0,
    'gru': 1.1,
    'bigru': 2.9,
    'gru_attention': 1.2,
    'bigru_attention': 3.0,
}


def network(name, **changes):
    torch.manual_seed(0)
    cfg = load_config(mmdet_asap.config(f'rescoring/{name}.py'), splits=())
    return build_network({**cfg.model, **changes})


def image(count, seed, num_classes=3):
    rng = np.random.default_rng(seed)
    boxes = np.hstack([rng.uniform(0, 60, (count, 2)), rng.uniform(20, 40, (count, 2))])
    return boxes, np.sort(rng.random(count))[::-1], rng.integers(num_classes, size=count)


def batch_of(*images):
    counts = np.array([len(scores) for _, scores, _ in images])
    columns = map(np.concatenate, zip(*images, strict=True))
    return make_batch(*columns, counts, np.tile([120.0, 100.0], (len(images), 1)))


@pytest.mark.parametrize('name', TABLE_7)
def test_sizes_are_the_papers(name):
    count = sum(weights.numel() for weights in network(name, num_classes=80).parameters())
    assert count / 1e6 == pytest.approx(TABLE_7[name], abs=0.1)


@pytest.mark.parametrize('name', ['pairwise', *TABLE_7])
def test_every_model_learns_and_reads_its_own_image_alone(name):
    model = network(name, num_classes=3, hidden_size=8)
    images = [image(count, seed) for seed, count in enumerate([5, 0, 30, 1, 9])]
    batch = batch_of(*images)
    labels = {'targets': 0.9 * (batch.labels == 1), 'weights': torch.ones(45)}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    before = model.eval()(batch, labels, 'loss')['loss']
    for _ in range(5):
        optimizer.zero_grad()
        model.train()(batch, labels, 'loss')['loss'].backward()
        optimizer.step()
    assert all(weights.grad.any() for weights in model.parameters())
    assert model.eval()(batch, labels, 'loss')['loss'] < before

    torch.testing.assert_close(model(batch), torch.cat([model(batch_of(one)) for one in images]))
    without_first = batch_of([column[1:] for column in images[0]])
    assert (model(without_first) != model(batch)[1:5]).any()


def test_shuffled_scores_return_to_their_detections():
    model = network('attention', num_classes=3, shuffle=1.0)
    batch = batch_of(image(7, 0), image(4, 1))
    torch.testing.assert_close(model.train()(batch), model.eval()(batch))


def test_attention_in_parts_keeps_no_pairs_and_has_the_same_gradients(monkeypatch):
    def step():
        model, kept = network('attention', num_classes=3, hidden_size=4, shuffle=0), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: kept.append(t.shape) or t, lambda t: t
        ):
            model(batch_of(image(50, 0))).sum().backward()
        return model.query.weight.grad, any(
            shape[-1:] == (50,) and len(shape) == 3 and shape[1] > 4 for shape in kept
        )

    whole, kept_pairs = step()
    monkeypatch.setattr(contextual, '_QUERIES_AT_ONCE', 10)
    in_parts, still_kept = step()
    assert kept_pairs and not still_kept
    torch.testing.assert_close(in_parts, whole)


def test_a_users_subclass_is_found_by_its_name():
    class Mine(PairwiseRescorer):
        pass

    assert type(build_network(dict(type='Mine', num_classes=2))) is Mine


def test_extreme_input_gets_finite_scores():
    boxes = [[5, 5, 0, 0], [5, 5, 0, 0], [9, 9, -4, -4], [-1e8, -1e8, 3e8, 3e8], [0, 0, 1e-9, 1e8]]
    batch = batch_of((np.array(boxes), np.array([1, 1, 0.5, 0, 0]), np.zeros(5, int)))
    assert network('pairwise', num_classes=1).eval()(batch).isfinite().all()


def reference_features(boxes, scores, labels, own, limit):
    """One detection's pair features, in the order that saved weights expect."""
    sides = np.minimum(boxes[own, :2] + boxes[own, 2:], boxes[:, :2] + boxes[:, 2:])
    common = (sides - np.maximum(boxes[own, :2], boxes[:, :2])).clip(min=0).prod(1)
    areas, ranks = boxes[:, 2:].prod(1), np.arange(len(scores))
    iou, inside = common / (areas[own] + areas - common), common / areas[own]
    others, stronger = (ranks != own) & (ranks < limit), ranks < own
    kinds = others & (labels != labels[own]), others & (labels == labels[own])
    closeness = [1, stronger, inside, inside * stronger, iou, iou**3, iou**3 * stronger, iou**9]
    selected = np.array([part * kind for part in closeness for kind in kinds])
    support = selected @ scores
    return [
        *np.log1p(selected.sum(1)) / 2,
        *np.log(support + 1e-3) / 3 + 1,
        *scores[own] / (scores[own] + support + 1e-6),
        *((kind * scores).max() for kind in kinds),
    ]


@pytest.mark.parametrize(('counts', 'limit'), [([12, 1, 0, 40, 9], 2048), ([500, 3], 450)])
def test_pair_features_are_those_of_a_plain_loop(monkeypatch, counts, limit):
    monkeypatch.setattr(features, 'MOST_NEIGHBOURS', limit)
    images = [image(count, seed) for seed, count in enumerate(counts)]
    expected = [reference_features(*one, i, limit) for one in images for i in range(len(one[1]))]
    np.testing.assert_allclose(features.pair_features(batch_of(*images)), expected, atol=1e-4)


def test_own_features_keep_their_columns():
    batch = batch_of((np.array([[0.0, 10, 60, 25]]), np.array([0.64]), np.array([0])))
    expected = [
        *(np.log(0.64 / 0.36) / 4, 0.64, 0.8),
        *(np.log(0.5) + 1, np.log(0.25) + 1, np.log(60 / 25), 0.5, 0.25, np.log(1.2)),
        *(0, -1.1, 1, np.exp(-3), 0),
    ]
    np.testing.assert_allclose(features.own_features(batch), [expected], atol=1e-5)
