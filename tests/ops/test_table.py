import copy
import pickle

import numpy as np
import pytest
import torch

from mmdet_asap.errors import InputError
from mmdet_asap.ops import neighbor_table
from tests.ops import inputs, references

# Neighbours of a template, by gamma and scale: the means behind the ASAP-NMS paper's Table 2.
TABLE_2 = {
    0.1: [75, 387, 1044.7, 3587.7, 5610.3],
    0.2: [31, 152, 487.3, 1673.3, 2978.3],
    0.3: [7.3, 56.3, 147.7, 445.3, 1306.7],
    0.4: [2.7, 17.3, 45.3, 158.7, 561.3],
    0.5: [1.3, 6, 25.3, 88, 295.3],
    0.6: [0, 2.7, 5.3, 24, 81.3],
    0.7: [0, 0.7, 2.7, 12, 40],
    0.8: [0, 0, 1.3, 4, 14],
}
STRIDED = {0.1: [2161, 2817], 0.2: [1042, 1371], 0.3: [393.3, 376.7]}
SQUARE = [[-8, -8, 8, 8]]


def paper_counts(gamma, strided_above=None):
    shapes = torch.tensor([[23.0, 12], [16, 16], [11, 22]])
    halves = (torch.tensor([2, 4, 7, 13, 24])[:, None, None] * shapes).reshape(-1, 2) / 2
    table = neighbor_table(torch.cat([-halves, halves], 1), 16, gamma, strided_above)
    return table.counts.reshape(5, 3).mean(1).tolist()


@pytest.mark.parametrize('gamma', TABLE_2)
def test_counts_are_the_papers(gamma):
    assert paper_counts(gamma) == pytest.approx(TABLE_2[gamma], abs=0.05)


@pytest.mark.parametrize('gamma', STRIDED)
def test_strided_counts_are_the_papers(gamma):
    assert paper_counts(gamma, 20)[3:] == pytest.approx(STRIDED[gamma], abs=0.05)


@pytest.mark.parametrize('seed', range(10))
def test_counts_equal_a_search_of_the_lattice(seed):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-30, 10, (4, 2))
    base = torch.tensor(np.concatenate([corners, corners + rng.uniform(3, 70, (4, 2))], 1))
    table = neighbor_table(base, rng.integers(5, 16, 2).tolist(), rng.uniform(0.01, 0.6))
    anchors, _ = references.anchors(table, 51, 51)
    middle = anchors.reshape(51, 51, 4, 4)[25, 25]
    expected = [(references.iou(box, anchors) >= table.gamma).sum() - 1 for box in middle]
    assert table.counts.tolist() == expected


def test_gamma_zero_makes_every_pair_neighbours():
    assert neighbor_table(SQUARE, 16, 0).counts.isinf().all()


def test_a_tiny_gamma_keeps_the_table_small():
    base = inputs.templates(16, [2, 4, 7, 13, 24])
    table = neighbor_table(base, 16, 1e-300)
    assert table.packed(base).numel() < 20_000
    assert table.counts.isfinite().all()


def test_a_table_survives_copying():
    table = neighbor_table(SQUARE, 4, 0.3)
    for other in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert torch.equal(other.packed(table.counts), table.packed(table.counts))


@pytest.mark.parametrize(
    ('arguments', 'cause'),
    [
        ((SQUARE, 16, 1.5), 'gamma is 1.5'),
        ((SQUARE, 16, -0.1), 'gamma is -0.1'),
        ((SQUARE, 16, float('nan')), 'gamma is nan'),
        ((SQUARE, 16, '0.3'), "gamma is '0.3'"),
        ((SQUARE, 0, 0.3), 'stride is 0'),
        ((SQUARE, (1, 2, 3), 0.3), 'stride is'),
        ((SQUARE, 16, 0.3, 0), 'strided_above is 0'),
        ((SQUARE[0], 16, 0.3), 'base_anchors has shape'),
        (([[8, 8, -8, -8]], 16, 0.3), 'Base anchor 0 is empty'),
        (([[0, 0, 1e9, 1e9]], 1, 0.3), 'too many or too large'),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        neighbor_table(*arguments)
