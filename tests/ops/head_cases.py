"""Seeded calls of the dense and the box stage, which cover the settings that their ops take."""

from dataclasses import replace

import numpy as np
import torch

from mmdet_asap import stages

DISTRIBUTION = stages.DistributionCoder(torch.arange(6.0))
CODERS = [
    stages.DeltaCoder((0.1, 0, 0, -0.1), (0.2, 0.2, 0.5, 0.5)),
    stages.DistanceCoder(),
    DISTRIBUTION,
    stages.CellCoder(),
    stages.CornerCoder(),
    stages.DeltaCoder(clip=False),
    stages.DistanceCoder(clip=False),
]
RULES = [
    dict(iou_threshold=0.45),
    dict(iou_threshold=0.1, offset=1),
    dict(iou_threshold=0.6, score_threshold=0.3, max_num=25),
    dict(type='soft_nms', iou_threshold=0.3, min_score=0.15),
]
TEMPLATES = torch.tensor([[-10.0, -6, 10, 6], [-4, -12, 4, 12], [-20, -20, 20, 20]])
SIZES, SCALES = [(60, 90), (64, 70), (30, 96)], [(1, 1), (0.5, 2), (1.25, 1.25)]


class Draws:
    def __init__(self, seed, device):
        self.rng, self.device = np.random.default_rng(seed), device

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape, mean=0.0):
        return torch.from_numpy(self.rng.standard_normal(shape, 'f') + mean).to(self.device)

    def shared_settings(self):
        return dict(
            nms=stages.read_rule(self.one_of(*RULES)),
            score_threshold=self.one_of(0, 0.05, 0.2),
            limit=self.one_of(1, 40, 40, None),
            min_size=self.one_of(-1, 0, 1),
            class_agnostic=self.one_of(False, False, True),
            background_first=self.one_of(False, True),
        )


def dense_case(seed, device='cpu'):
    """The arguments of `stages.dense_detections`."""
    draws, coder = Draws(seed, device), CODERS[seed % len(CODERS)]
    batch, channels, strides = draws.one_of(1, 3), draws.one_of(2, 5, 19), [(8, 8), (16, 12)]
    on_points = isinstance(coder, stages.DistanceCoder | stages.CellCoder)
    per_cell = 1 if on_points else draws.one_of(1, 3)
    levels = tuple(
        stages.point_level(stride)
        if on_points
        else stages.anchor_level(TEMPLATES[:per_cell], stride)
        for stride in strides
    )

    def maps(depth, mean=0.0):
        shapes = [(batch, per_cell * depth, 64 // y, 96 // x) for x, y in strides]
        return [draws.normal(*shape, mean=mean) for shape in shapes]

    logits, codes = maps(channels), maps(24 if coder is DISTRIBUTION else 4)
    if isinstance(coder, stages.DistanceCoder):
        codes = [10 * level.abs() for level in codes]
    if isinstance(coder, stages.CornerCoder):
        codes = [level.unflatten(1, (-1, 2, 2)).abs().cumsum(2).flatten(1, 3) for level in codes]
    settings = stages.DenseSettings(
        levels,
        channels,
        coder=coder,
        activation=('sigmoid', 'softmax', 'none', 'softmax', 'sigmoid', torch.tanh)[seed % 6],
        candidates=draws.one_of(7, 150, None),
        top_k_per=('level', 'prior', 'level', 'class', 'prior')[seed % 5],
        **draws.shared_settings(),
    )
    scales, factors = draws.one_of(None, SCALES[:batch]), draws.one_of(None, maps(1, mean=1))
    return logits, codes, SIZES[:batch], settings, scales, factors


def box_case(seed, device='cpu'):
    """The arguments of `stages.final_boxes`."""
    draws = Draws(seed, device)
    counts, classes = draws.one_of([70], [33, 0, 90], [16, 16]), draws.one_of(1, 4, 30)
    width = (4, 4 * classes, 4 * classes + 4, None)[seed % 4]
    corners = [(draws.normal(count, 2, 2).abs() * 20).cumsum(1).flatten(1) for count in counts]
    logits = [2 * draws.normal(count, classes + 1) for count in counts]
    deltas = [width and draws.normal(count, width) for count in counts]
    settings = stages.BoxSettings(
        coder=draws.one_of(CODERS[0], CODERS[5]),
        activation=(None, None, torch.sigmoid)[seed % 3],
        **draws.shared_settings(),
    )
    scales = draws.one_of(None, SCALES[: len(counts)])
    return corners, logits, deltas, SIZES[: len(counts)], settings, scales


def by_class(settings, classes):
    """The settings with three pairs of thresholds, which the classes take in turn."""
    floors, ious = (
        tuple((three * classes)[:classes]) for three in ([0.3, 0.02, 0.6], [0.6, 0.1, 0.3])
    )
    rule = settings.nms._replace(iou_threshold=min(ious), class_ious=ious)
    return replace(settings, score_threshold=floors, nms=rule, class_agnostic=False)
