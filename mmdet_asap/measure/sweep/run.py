"""Runs every setting on each image's RPN outputs, and reports time beside accuracy."""

import statistics
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from functools import partial
from typing import Any

from mmdet_asap.measure import advice, configs, detectors, plots
from mmdet_asap.measure.agreement import agreement
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.detectors import ConfigSubject
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.images import ground_truth
from mmdet_asap.measure.proposals import ProposalStage, Setting, with_own_setting
from mmdet_asap.measure.report import Column, Report, Row, Table, progress, show
from mmdet_asap.measure.scoring import Detections, recall
from mmdet_asap.measure.subjects import Inputs, over_images
from mmdet_asap.measure.sweep import second_stage
from mmdet_asap.measure.sweep.curves import gamma_curves
from mmdet_asap.measure.sweep.pairs import Pairs
from mmdet_asap.measure.timing import race, time_call
from mmdet_asap.ops import neighbor_table
from mmdet_asap.ops.maxpool import maxpool_windows

_ENOUGH_IMAGES = 200  # On fifty, chance moves AP by about a point.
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
    Column('mask_ap', 'Mask mAP', 2),
)
_LEGEND = (
    "ms is the head's predict_by_feat. Speed-up and Same % are against stock, and Over exact is "
    'the speed-up over our exact NMS, at the same limit. Whole ms adds the backbone and the RoI '
    "head at that limit, with our stages in all rows but stock's. Recall is at IoU 0.5."
)


class Sweep:
    def __init__(self, stock: ConfigSubject, ours: ConfigSubject, args: Namespace) -> None:
        self.stock, self.ours, self.stage = stock, ours, ProposalStage(stock)
        self.truth = ground_truth(stock.cfg, stock.dataset, stock.images)
        self.settings = self._settings(args)
        pictured = min(args.gammas, key=lambda gamma: abs(gamma - _PAPER_GAMMA))
        self.pairs = Pairs(self.stage.iou_threshold, pictured)
        self.images: list[dict[Setting, Row]] = []

    def _settings(self, args: Namespace) -> list[Setting]:
        """Stock comes first. Variants that change nothing on these anchors are left out."""
        generator = self.stage.stock.prior_generator
        levels = list(zip(generator.base_anchors, generator.strides, strict=True))
        steps = [neighbor_table(*level, 1, args.strided_above).steps for level in levels]
        placements = [None, args.strided_above] if max(map(max, steps)) > 1 else [None]
        partners = [maxpool_windows(*level, 1, True)[:, 2].max() for level in levels]
        scales = [False, True] if max(partners) >= 0 else [False]
        limits = list(dict.fromkeys([self.stage.cfg.max_per_img, *args.kept]))
        settings = [Setting('stock', kept) for kept in limits]
        for kept in limits:
            ours = [Setting('exact', kept)]
            ours += [Setting('ASAP', kept, g, p) for p in placements for g in sorted(args.gammas)]
            ours += [
                Setting('MaxPool', kept, alpha=alpha, multi_scale=multi)
                for multi in scales
                for alpha in sorted(args.alphas)
            ]
            settings += with_own_setting(
                ours, find_heads(self.ours.model).rpn, self.stage.iou_threshold
            )
        return list(dict.fromkeys(settings))

    def step(self, index: int) -> None:
        batch, device = self.stock.batch(index), self.stock.device
        if index == 0:  # A first run is slow.
            for subject in (self.stock, self.ours):
                subject.model.test_step(batch)
        (sample, features, maps), network_ms = time_call(partial(self._network, batch), device)
        meta = sample.metainfo
        calls = {setting: [self.stage.call(setting, maps, [meta])] for setting in self.settings}
        timings = race(calls, _ROUNDS, device, brief=True)
        proposals = {setting: timing.outputs[0][0] for setting, timing in timings.items()}
        found, roi_ms = self._second_stage(features, sample, proposals)
        scale = maps[0][0].new_tensor([*meta.get('scale_factor', (1, 1))] * 2)
        outcomes = {}
        for setting, (ms, *_) in timings.items():
            boxes, stock = proposals[setting].bboxes, Setting('stock', setting.kept)
            timed = stock if setting == stock else Setting('exact', setting.kept)
            outcomes[setting] = dict(
                zip(('reached', 'iou_tests'), self.stage.work(setting, maps, meta), strict=False),
                ms=ms,
                model_ms=network_ms + ms + roi_ms[timed],
                agreement=agreement(boxes, proposals[stock].bboxes),
                coverage=self.truth.coverage(index, boxes / scale),
                found=found.get(setting),
            )
        self.pairs.add(self.stage.candidates(maps, meta, self.stage.cfg.get('nms_pre', -1)), meta)
        self.images.append(outcomes)

    def _network(self, batch: dict[str, Any]) -> tuple[Any, Any, Any]:
        model = self.stock.model
        data = model.data_preprocessor(batch, False)
        features = model.extract_feat(data['inputs'])
        return data['data_samples'][0], features, self.stage.stock(features)

    def _second_stage(
        self, features: Any, sample: Any, proposals: dict[Setting, Any]
    ) -> tuple[dict[Setting, Detections], dict[Setting, float]]:
        """The settings' detections, and the RoI head's time for stock and exact at each limit."""
        stock, ours = find_heads(self.stock.model), find_heads(self.ours.model)
        found: dict[Setting, Detections] = {}
        times: dict[Setting, float] = defaultdict(float)
        if stock.roi is None:
            return found, times
        is_shared, has_labels = (
            second_stage.is_separable(stock),
            not all(own.ignored.all() for own in self.truth.objects),
        )
        for setting, own in proposals.items():
            if setting.method in ('stock', 'exact') or (has_labels and not is_shared):
                heads = stock if setting.method == 'stock' else ours
                call = partial(second_stage.detections_from, heads, features, sample, own)
                found[setting], times[setting] = time_call(call, self.stock.device)
        if has_labels and (others := [setting for setting in proposals if setting not in found]):
            sets = [proposals[setting].bboxes for setting in others]
            rest = second_stage.detections_from_each(ours, features, sample, sets)
            found.update(zip(others, rest, strict=True))
        return found, times

    def series(self, setting: Setting, key: str) -> list[Any]:
        return [image[setting].get(key) for image in self.images]

    def rows(self) -> dict[Setting, Row]:
        rows: dict[Setting, Row] = {}
        for setting in self.settings:
            row = rows[setting] = {key.name: getattr(setting, key.name) for key in fields(Setting)}
            row.update(setting=setting.label, **recall(self.series(setting, 'coverage')))
            for key in ('ms', 'model_ms', 'reached', 'iou_tests'):
                if None not in (values := self.series(setting, key)):
                    row[key] = statistics.fmean(values)
            if None not in (found := self.series(setting, 'found')):
                row |= self.truth.average_precision(dict(enumerate(found)))
            if setting.method != 'stock':
                row['agreement'] = statistics.fmean(self.series(setting, 'agreement'))
                row['speed_up'] = rows[Setting('stock', setting.kept)]['ms'] / row['ms']
                row['over_exact'] = rows[Setting('exact', setting.kept)]['ms'] / row['ms']
        return rows

    def advise(self, rows: dict[Setting, Row], budget: advice.Budget) -> tuple[Setting, list[str]]:
        """The setting to use, and the reasons. The default is exact NMS at the config's limit."""
        first, options = self.settings[0], {}
        for setting in sorted(rows, key=lambda own: own.method != 'exact'):
            loss = advice.loss_between(rows[setting], rows[first], 'agreement')
            # Agreement is with stock at the same limit, so it cannot judge another limit.
            if setting.method != 'stock' and (
                loss.metric != 'agreement' or setting.kept == first.kept
            ):
                name = f'{setting.label}, with {setting.kept:,} kept,'
                options[setting] = advice.Option(name, self.series(setting, 'model_ms'), loss)
        best, sentences = advice.choose(options, budget)
        sentences.append(
            f'The choice is {options[best].name} and the whole model then takes '
            f"{show(rows[best]['model_ms'])} ms, for stock's {show(rows[first]['model_ms'])}."
        )
        return best, [*sentences, *_costs(rows[best], rows[first], len(self.images))]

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


def _costs(ours: Row, stock: Row, images: int) -> Iterator[str]:
    if 'ar' in stock:
        yield (
            f"The proposals' recall at IoU 0.5 is {ours['recall50']:.1f} for stock's "
            f"{stock['recall50']:.1f}, and their AR {ours['ar']:.1f} for stock's {stock['ar']:.1f}."
        )
    else:
        yield f"Recall needs labels. It gives {ours['agreement']:.1f}% of stock's proposals."
    if images < _ENOUGH_IMAGES:
        yield (
            f'These are too few images ({images}) to show a small loss of accuracy. Before you '
            f'change the limit or the NMS, sweep {_ENOUGH_IMAGES} or more (--max-iter).'
        )


def run(inputs: Inputs, report: Report, args: Namespace) -> None:
    (choice,) = choose(inputs, ['greedy_faster_rcnn.py'])
    detectors.refuse_two_scales(choice)
    stock, ours = detectors.load_pair(choice, inputs)
    report.protect(ours.files())
    report.environment['config'] = choice.name
    sweep = Sweep(stock, ours, args)

    def write() -> None:
        progress(f'Scoring {len(sweep.settings)} settings on {len(sweep.images)} images')
        rows, first = sweep.rows(), sweep.settings[0]
        best, sentences = sweep.advise(rows, advice.Budget(args.max_ap_loss, args.min_agreement))
        nms = dict(_delete_=True, **best.nms(sweep.stage.iou_threshold))
        test_cfg = dict(rpn=dict(max_per_img=best.kept, nms=nms))
        lines = configs.config_lines(choice.cfg, dict(gamma=None), test_cfg=test_cfg)
        notes = [_LEGEND, *configs.unmeasured(choice.cfg, 'fp16', 'network', 'rescorer')]
        if stock.truth:
            notes.append(sweep.truth.note(dict(enumerate(sweep.series(first, 'found')))))
        ordered = sorted(rows.values(), key=lambda row: -row['kept'])
        report.put(sweep.neighbors())
        report.put(sweep.pairs.table())
        report.advice = [*sentences, f'Put this in a config that inherits {choice.name}:', lines]
        report.put(Table('settings', 'Settings', _COLUMNS, ordered, notes))
        report.plot('gamma', gamma_curves(ordered, rows[first], rows[best]))
        if figure := sweep.pairs.figure():
            report.plot('pairs', figure)

    over_images(stock.images, sweep.step, inputs, report, write)
