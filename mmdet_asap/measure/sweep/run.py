"""Runs every setting on each image's RPN outputs, and reports time beside accuracy."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmdet_asap.measure import configs, detectors, plots
from mmdet_asap.measure.accuracy import recall
from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.config_lines import config_lines
from mmdet_asap.measure.detectors import Detector
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.images import ground_truth
from mmdet_asap.measure.inputs import Inputs
from mmdet_asap.measure.proposals import ProposalStage, Setting, with_own_setting
from mmdet_asap.measure.report import Column, Report, Table, over_images, progress
from mmdet_asap.measure.sweep import second_stage
from mmdet_asap.measure.sweep.advice import Bounds, advise
from mmdet_asap.measure.sweep.curves import gamma_curves
from mmdet_asap.measure.sweep.pairs import Pairs
from mmdet_asap.measure.timing import Call, time_call
from mmdet_asap.ops import neighbor_table
from mmdet_asap.ops.maxpool import maxpool_windows

_ROUNDS = 3
_PAPER_GAMMA = 0.3
_COLUMNS = (
    Column('kept', 'Kept'),
    Column('setting', 'NMS'),
    Column('ms', 'ms'),
    Column('speed_up', 'Speed-up'),
    Column('over_exact', 'Over exact', 2),
    Column('model_ms', 'Whole ms'),
    Column('reached', 'Reached', 0),
    Column('iou_tests', 'IoU tests', 0),
    Column('agreement', 'Same %', 1),
    Column('recall50', 'Recall', 1),
    Column('ar', 'AR', 1),
    Column('ap', 'mAP', 2),
    Column('ap50', 'AP50', 2),
)
_LEGEND = (
    "ms is the head's predict_by_feat. Speed-up and Same % are against stock, and Over exact is "
    'the speed-up over our exact NMS, at the same limit. Whole ms adds the backbone and the RoI '
    "head at that limit, with our stages in all rows but stock's. Recall is at IoU 0.5."
)


class Grid(NamedTuple):
    gammas: Sequence[float]
    kept: Sequence[int]
    strided_above: float
    alphas: Sequence[float]


class Outcome(NamedTuple):
    """What one setting gave on one image."""

    ms: float
    model_ms: float
    work: list[int]
    agreement: float
    coverage: Tensor
    detections: Any  # `as_rows` of them, or None without labels or an RoI head


class Sweep:
    def __init__(self, stock: Detector, ours: Detector, grid: Grid, device: torch.device) -> None:
        self.stock, self.ours, self.grid, self.device = stock, ours, grid, device
        self.stage = ProposalStage(stock)
        self.truth = ground_truth(stock.cfg, stock.dataset, stock.images)
        generator = self.stage.stock.prior_generator
        self.levels = list(zip(generator.base_anchors, generator.strides, strict=True))
        self.settings = self._settings()
        pictured = min(grid.gammas, key=lambda gamma: abs(gamma - _PAPER_GAMMA))
        self.pairs = Pairs(self.stage.iou_threshold, pictured)
        self.images: list[dict[Setting, Outcome]] = []

    def _settings(self) -> list[Setting]:
        """Stock comes first. Variants that change nothing on these anchors are left out."""
        grid = self.grid
        steps = [neighbor_table(*level, 1, grid.strided_above).steps for level in self.levels]
        placements = [None, grid.strided_above] if max(map(max, steps)) > 1 else [None]
        partners = [maxpool_windows(*level, 1, True)[:, 2].max() for level in self.levels]
        scales = [False, True] if max(partners) >= 0 else [False]
        limits = list(dict.fromkeys([self.stage.cfg.max_per_img, *grid.kept]))
        settings = [Setting('stock', kept) for kept in limits]
        for kept in limits:
            ours = [Setting('exact', kept)]
            ours += [Setting('ASAP', kept, g, p) for p in placements for g in sorted(grid.gammas)]
            ours += [
                Setting('MaxPool', kept, alpha=alpha, multi_scale=multi)
                for multi in scales
                for alpha in sorted(grid.alphas)
            ]
            settings += with_own_setting(ours, self.ours.model, self.stage.iou_threshold)
        return list(dict.fromkeys(settings))

    def step(self, index: int) -> None:
        batch = self.stock.batch(index)
        if index == 0:  # A first run is slow.
            for detector in (self.stock, self.ours):
                detector.model.test_step(batch)
        (sample, features, maps), network_ms = time_call(partial(self._network, batch), self.device)
        meta = sample.metainfo
        calls = {setting: self.stage.call(setting, maps, [meta]) for setting in self.settings}
        proposals, times = self._time(calls, index)
        detections, roi_ms = self._second_stage(features, sample, proposals)
        scale = maps[0][0].new_tensor([*meta.get('scale_factor', (1, 1))] * 2)
        outcomes = {}
        for setting in self.settings:
            boxes, stock = proposals[setting].bboxes, Setting('stock', setting.kept)
            timed = stock if setting == stock else Setting('exact', setting.kept)
            outcomes[setting] = Outcome(
                times[setting],
                network_ms + times[setting] + roi_ms.get(timed, 0),
                self.stage.work(setting, maps, meta),
                agreement(boxes, proposals[stock].bboxes),
                self.truth.coverage(index, boxes / scale),
                detections.get(setting),
            )
        self.pairs.add(self.stage.candidates(maps, meta, self.stage.cfg.get('nms_pre', -1)), meta)
        self.images.append(outcomes)

    def _network(self, batch: dict[str, Any]) -> tuple[Any, Any, Any]:
        model = self.stock.model
        data = model.data_preprocessor(batch, False)
        features = model.extract_feat(data['inputs'])
        return data['data_samples'][0], features, self.stage.stock(features)

    def _time(self, calls: dict[Setting, Call], index: int) -> tuple[Any, dict[Setting, float]]:
        proposals = {}
        samples: dict[Setting, list[float]] = {setting: [] for setting in calls}
        for number in range(_ROUNDS):
            # Stock is slow enough to time by one call.
            turn = [setting for setting in calls if number == 0 or setting.method != 'stock']
            random.Random(_ROUNDS * index + number).shuffle(turn)
            for setting in turn:
                (proposals[setting],), ms = time_call(calls[setting], self.device)
                samples[setting].append(ms)
        # The least time is the one that nothing interrupted, and in which no table was built.
        return proposals, {setting: min(own) for setting, own in samples.items()}

    def _second_stage(
        self, features: Any, sample: Any, proposals: dict[Setting, Any]
    ) -> tuple[dict[Setting, np.ndarray], dict[Setting, float]]:
        """The settings' detections, and the RoI head's time for stock and exact at each limit."""
        stock, ours = find_heads(self.stock.model), find_heads(self.ours.model)
        found: dict[Setting, np.ndarray] = {}
        times: dict[Setting, float] = {}
        if stock.roi is None:
            return found, times
        for setting in self.settings:
            if setting.method in ('stock', 'exact'):
                heads = stock if setting.method == 'stock' else ours
                call = partial(
                    second_stage.detections_from, heads, features, sample, proposals[setting]
                )
                found[setting], times[setting] = time_call(call, self.device)
        if not self.truth.labelled:
            return {}, times
        others = [setting for setting in self.settings if setting not in found]
        if second_stage.is_separable(stock):
            sets = [proposals[setting].bboxes for setting in others]
            rest = second_stage.detections_from_each(ours, features, sample, sets)
        else:
            rest = [
                second_stage.detections_from(ours, features, sample, proposals[s]) for s in others
            ]
        return {**found, **dict(zip(others, rest, strict=True))}, times

    def rows(self) -> dict[Setting, dict[str, Any]]:
        rows: dict[Setting, dict[str, Any]] = {}
        for setting in self.settings:
            outcomes = (image[setting] for image in self.images)
            ms, model_ms, work, same, coverage, found = zip(*outcomes, strict=True)
            row = rows[setting] = {key.name: getattr(setting, key.name) for key in fields(Setting)}
            row.update(setting=setting.label, ms=statistics.fmean(ms), **recall(coverage))
            row['model_ms'] = statistics.fmean(model_ms)
            row.update(zip(('reached', 'iou_tests'), np.mean(work, 0).tolist(), strict=False))
            if found[0] is not None:
                row.update(self.truth.average_precision(found))
            if setting.method != 'stock':
                row['agreement'] = statistics.fmean(same)
                row['speed_up'] = rows[Setting('stock', setting.kept)]['ms'] / row['ms']
                row['over_exact'] = rows[Setting('exact', setting.kept)]['ms'] / row['ms']
        return rows

    def neighbors(self) -> Table:
        """The paper's Table 2: the mean number of neighbours, by the size of the template."""
        rows = []
        sizes: set[int] = set()
        for setting in self.settings:
            if setting.gamma and setting.kept == self.settings[0].kept:
                counts = [
                    dict(size=round(float((box[2:] - box[:2]).prod().sqrt())), count=float(count))
                    for table in self.stage.stage_settings(setting).tables
                    for box, count in zip(table.base_anchors, table.counts, strict=True)
                ]
                groups = plots.grouped(counts, 'size')
                means = {str(k): statistics.fmean(c['count'] for c in v) for k, v in groups.items()}
                rows.append(dict(setting=setting.label, **means))
                sizes.update(groups)
        columns = [Column('setting', 'NMS'), *(Column(str(s), f'{s} px', 1) for s in sorted(sizes))]
        return Table('neighbors', 'Neighbours of an anchor, by its root area', columns, rows)


@torch.no_grad()
def run(inputs: Inputs, report: Report, grid: Grid, bounds: Bounds, log_interval: int) -> None:
    (choice,) = choose(inputs, ['greedy_faster_rcnn.py'])
    detectors.refuse_two_scales(choice)
    stock, ours = detectors.load_pair(choice, inputs)
    report.protect(detectors.files_read(choice, stock.dataset))
    sweep = Sweep(stock, ours, grid, inputs.device)
    first = sweep.settings[0]

    def summarize() -> None:
        if not sweep.images:
            return
        progress(f'Scoring {len(sweep.settings)} settings on {len(sweep.images)} images')
        report.environment.update(config=choice.name, images=str(len(sweep.images)))
        rows = sweep.rows()
        model_ms = [image[Setting('exact', first.kept)].model_ms for image in sweep.images]
        best, sentences = advise(rows, model_ms, bounds)
        nms = dict(_delete_=True, **best.nms(sweep.stage.iou_threshold))
        test_cfg = dict(rpn=dict(max_per_img=best.kept, nms=nms))
        lines = config_lines(choice.cfg, dict(gamma=None), test_cfg=test_cfg)
        left_out = 'fp16', 'network', 'rescorer', 'final_score_thr'
        notes = [_LEGEND, *configs.unmeasured(choice.cfg, *left_out)]
        if find_heads(stock.model).roi is not None:
            found = [image[first].detections for image in sweep.images]
            notes.append(sweep.truth.note(found))
        ordered = sorted(rows.values(), key=lambda row: -row['kept'])
        report.put(sweep.neighbors())
        report.put(sweep.pairs.table())
        report.advice = [*sentences, f'Put this in a config that inherits {choice.name}:', lines]
        report.put(Table('settings', 'Settings', _COLUMNS, ordered, notes))
        report.plot('gamma', gamma_curves(ordered, rows[first], rows[best]))
        if figure := sweep.pairs.figure():
            report.plot('pairs', figure)

    over_images(stock.images, sweep.step, summarize, log_interval)
