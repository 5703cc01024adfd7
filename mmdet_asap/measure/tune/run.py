"""The rounds of `tune`: network, proposals, gamma, size and file. Each saves its winner."""

import math
import os
import re
import shutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from mmdet_asap.engine.configs import load_config
from mmdet_asap.errors import ASAPError
from mmdet_asap.export.writing import prefer_runtime
from mmdet_asap.files import check_output, refuse_foreign, replacing, scratch_folder
from mmdet_asap.hosts.mmdet.rpn import RPNMixin
from mmdet_asap.layers import PRECISIONS
from mmdet_asap.measure import plots
from mmdet_asap.measure.advice import Budget
from mmdet_asap.measure.choices import choose
from mmdet_asap.measure.detectors import ConfigSubject, load_pair
from mmdet_asap.measure.exported import build_exporter
from mmdet_asap.measure.fps.compare import network_steps
from mmdet_asap.measure.heads import find_heads
from mmdet_asap.measure.report import Column, Report, Row, Table
from mmdet_asap.measure.scoring import METRICS
from mmdet_asap.measure.subjects import Inputs
from mmdet_asap.measure.tune.search import Candidate, Search, claim
from mmdet_asap.measure.tune.settings import Setting, config_text
from mmdet_asap.predict.metadata import KEY
from mmdet_asap.predict.runtimes import installed_runtimes, runtimes_for

_PROPOSALS, _GAMMAS = (500, 300, 100), (0.3, 0.5)
_CALIBRATION = 32  # pictures, for an .onnx file in int8
# Each round's part of the time budget. One that ends early leaves its time to the next.
_WEIGHTS = dict(network=50, proposals=15, gamma=3, scale=15)
_FILES_WEIGHT = 10  # for each precision
_LAST_EXPORT = 0.85  # of the time budget, which leaves time to score the files
_HEADER = '# Written by `mmdet-asap tune`, whose next run in this folder replaces it.'
_COLUMNS = (
    Column('setting', 'Setting'),
    Column('speed_up', 'Speed-up', 2),
    Column('speed_up_margin', '+/-', 2),
    Column('loss', 'Loss', 2),
    Column('loss_margin', '+/-', 2),
    Column('metric', 'Of'),
    Column('pictures', 'Pictures'),
    Column('verdict', 'Verdict'),
    Column('output', 'Saved as'),
)
_LEGEND = (
    'Speed-up is against stock, through Detector. Loss is in points, against `accelerate` alone, '
    'on as many pictures as it took to tell. Each +/- is a 95% margin.'
)


def run(inputs: Inputs, report: Report, args: Namespace) -> None:
    (choice,) = choose(inputs, ())
    report.environment['config'] = choice.name
    Setting(scale=min(args.scales, default=None)).apply(choice.cfg)  # which may refuse --scales
    stock, ours = load_pair(choice._replace(cfg=Setting().apply(choice.cfg)), inputs)
    tuner = Tuner(ours, inputs, report, args)
    try:
        best = tuner.tune_config(Candidate('stock', Setting(), stock, stock.model))
        with scratch_folder(report.folder) as folder:
            # With fewer proposals or pixels, every file may fail where the config passed.
            for setting in dict.fromkeys([best.setting._replace(network=None), Setting()]):
                if args.formats and not tuner.best_file:
                    tuner.tune_file(setting, best, folder)
        if args.formats and not tuner.best_file:
            tuner.notes.append('So no file was saved. Serve tuned.py.')
    finally:
        tuner.put_report()


class Tuner:
    def __init__(
        self, config: ConfigSubject, inputs: Inputs, report: Report, args: Namespace
    ) -> None:
        self.config, self.inputs, self.report, self.args = config, inputs, report, args
        self.paths = {own: report.folder / f'tuned{own}' for own in ('.py', '.onnx', '.pt2')}
        report.protect(read := list(config.files()))
        for suffix, path in self.paths.items():
            check_output(path, read)
            mark = re.escape(_HEADER if suffix == '.py' else KEY)
            refuse_foreign(path, mark, 'an output of this command')
        budget = Budget(args.max_ap_loss, args.min_agreement)
        self.search = Search(config, budget, 60 * args.minutes)
        self.best: Candidate | None = None
        self.best_file: Candidate | None = None
        self.notes: list[str] = []
        self._text = ''  # of tuned.py

    def tune_config(self, stock: Candidate) -> Candidate:
        search, (steps, self.notes) = (
            self.search,
            network_steps(list(PRECISIONS), self.config.device),
        )
        exact = [self._in_place(Setting('fp32'))] if steps else []
        search.begin(stock, self._in_place(Setting()), exact)
        self._save_config(best := search.reference)
        rounds = dict(network=[step.network for step in steps[1:]], **self._variations())
        rounds = {key: values for key, values in rounds.items() if values}
        files = _FILES_WEIGHT * max(len(steps), 1) if self.args.formats else 0
        total = sum(map(_WEIGHTS.__getitem__, rounds)) + files
        until = 0.0
        for key, values in rounds.items():
            until += _WEIGHTS[key] / total
            if search.spent() > until:
                self.notes.append(f'There was no time to vary the {key}. Give more --minutes.')
                continue
            rivals = [self._in_place(best.setting._replace(**{key: own})) for own in values]
            shared: dict[int, Any] | None = {} if key in ('proposals', 'gamma') else None
            for own in (group := [best, *rivals]):
                own.shared = shared
            best = search.pick(best, search.time(best, rivals), until) or best
            for own in group:
                own.shared = None
                if own not in (best, search.reference):
                    own.close()
            self._save_config(best)
        return best

    def _variations(self) -> dict[str, Sequence[Any]]:
        heads = find_heads(self.config.model)
        own = (self.config.cfg.model.get('test_cfg') or {}).get('rpn') or {}
        return dict(
            proposals=[n for n in _PROPOSALS if heads.roi and n < own.get('max_per_img', 0)],
            gamma=_GAMMAS if isinstance(heads.rpn, RPNMixin) else (),
            scale=sorted(set(self.args.scales), reverse=True),
        )

    def _in_place(self, setting: Setting) -> Candidate:
        options = dict(checkpoint=self.config.checkpoint, device=self.config.device)
        return Candidate(
            setting.name, setting, self.config, setting.apply(self.config.cfg), **options
        )

    def tune_file(self, setting: Setting, yardstick: Candidate, folder: Path) -> None:
        """Judges each file before the next export, which could take all the time that is left."""
        search = self.search
        for network, path in self._files(setting, yardstick.setting.network, folder):
            own, runtimes = setting._replace(network=network), installed_runtimes(path)
            missing = sorted({*runtimes_for(path)} - {*runtimes})
            self.notes += [f'`pip install {name}` adds a runtime to try.' for name in missing]
            rivals = [
                Candidate(
                    f'{path.suffix} on {runtime}, {own.name}',
                    own,
                    self.config,
                    str(path),
                    runtime=runtime,
                )
                for runtime in runtimes
                if (runtime, network) != ('onnxruntime', 'bf16')  # It would run that in fp32.
            ]
            rivals = search.time(yardstick, rivals) if rivals else []
            rivals.sort(key=lambda rival: -rival.speed_up)
            self._save_file(search.pick(self.best_file, rivals))
            for rival in rivals:
                rival.close()

    def _files(
        self, setting: Setting, likeliest: str | None, folder: Path
    ) -> Iterator[tuple[str, Path]]:
        reader = self.search.reference
        pictures = [reader.path(index) for index in self.search.screening[:_CALIBRATION]]
        try:
            exporter = build_exporter(setting.apply(self.config.cfg), self.args.size)
            exporter.load_weights(self.config.checkpoint)
        except ASAPError as error:
            self.notes.append(f'The model cannot be exported: {error}')
            return
        failed = set()  # Where fp32 fails, the other precisions do too.
        for network, suffix in self._forms(likeliest):
            if ('fp32', suffix) not in failed:
                self.search.log(f'Exporting a {suffix} file in {network}')
                try:
                    exporter.write(path := folder / f'{network}{suffix}', network, pictures)
                except ASAPError as error:
                    failed.add((network, suffix))
                    self.notes.append(f'There is no {suffix} file in {network}: {error}')
                else:
                    yield network, path

    def _forms(self, likeliest: str | None) -> Iterator[tuple[str, str]]:
        """Precisions and formats: safe ones until a file is saved, then others while there is time.

        A .pt2 computes as the model does in place, so it is safe in the winner's precision, and
        slower or worse in any other. An .onnx in low precision is what may be much faster.
        """
        steps, _ = network_steps(list(PRECISIONS), torch.device('cpu'))
        networks = [str(step.network) for step in reversed(steps)] or ['fp32']
        networks.sort(key=lambda network: network != likeliest)
        left = [(own, f'.{kind}') for kind in sorted({*self.args.formats}) for own in networks]
        for form in (likeliest, '.pt2'), ('fp32', '.onnx'), ('fp32', '.pt2'):
            if form in left and not self.best_file:
                yield left.pop(left.index(form))
        for form in left:
            if self.search.spent() > _LAST_EXPORT:
                self.notes.append('There was no time to try every file. Give more --minutes.')
                return
            yield form

    def _save_config(self, best: Candidate) -> None:
        """It has --cfg-options and the checkpoint, which were measured too, but not --data-root."""
        (path,) = self.inputs.configs
        cfg = best.setting.apply(load_config(path, options=self.inputs.options, splits=()))
        for source in self.inputs.checkpoints:
            cfg.test_checkpoint = (
                source if '://' in source else os.path.abspath(self.config.checkpoint)
            )
        self._text = config_text(load_config(path, splits=()), cfg)
        with replacing(self.paths['.py']) as scratch:
            scratch.write_text(f'{_HEADER}\n# {claim(best)}.\n{self._text}\n', 'utf-8')
        self.best = best
        self.put_report()

    def _save_file(self, best: Candidate | None) -> None:
        if best and best is not self.best_file:
            with replacing(self.paths[suffix := Path(best.file).suffix]) as scratch:
                shutil.copyfile(best.file, scratch)
                if suffix == '.onnx':
                    prefer_runtime(scratch, str(best.runtime))
            self.best_file = best
            self.paths['.pt2' if suffix == '.onnx' else '.onnx'].unlink(missing_ok=True)
            self.put_report()

    def put_report(self) -> None:
        if not self.best:
            return
        search, report, reference = self.search, self.report, self.search.reference.results
        outputs = {self.best: self.paths['.py']}
        if self.best_file:
            outputs[self.best_file] = self.paths[Path(self.best_file.file).suffix]
        rows = [_row(own, outputs.get(own)) for own in search.candidates]
        report.environment['images'] = str(len(reference))
        report.advice = [f'{path} ({own.name}) has {claim(own)}.' for own, path in outputs.items()]
        earlier = [
            path for path in self.paths.values() if path.exists() and path not in outputs.values()
        ]
        report.advice += [f'{path} is still that of an earlier run.' for path in earlier]
        if any('too few' in own.verdict for own in search.candidates):
            report.advice.append('More pictures, or a larger budget, may allow a faster setting.')
        if any('little time' in own.verdict for own in search.candidates):
            report.advice.append('More --minutes may allow a faster setting.')
        report.advice += [*dict.fromkeys(self.notes), 'tuned.py holds:', self._text]
        notes = [_LEGEND, search.truth.note(reference)]
        report.put(Table('settings', 'Settings', _COLUMNS, rows, notes))
        report.plot('speed', _speed_against_accuracy(search, outputs))


def _row(own: Candidate, output: Path | None) -> Row:
    row = dict(setting=own.name, **own.setting._asdict(), runtime=own.runtime, verdict=own.verdict)
    row['output'] = output and output.name
    if own.cost:
        row.update(speed_up=own.speed_up, speed_up_margin=own.speed_up * own.speed_margin)
    if own.loss:
        metric, value, margin = own.loss
        row.update(metric=METRICS[metric], loss=value, loss_margin=margin, pictures=own.pictures)
    return row


def _speed_against_accuracy(search: Search, outputs: dict[Candidate, Path]) -> Figure:
    """Losses are from different pictures, so each is drawn below the reference's one AP."""
    scores = search.truth.average_precision(search.reference.results)
    key = next((key for key in ('mask_ap', 'ap') if key in scores), 'matched')
    marks = {}
    for own in (own for own in search.candidates if own.cost):
        name = f'{own.name}: {outputs[own].name if own in outputs else own.verdict}'
        _, loss, margin = own.loss or (key, 0 if own.holds or own.name == 'stock' else math.nan, 0)
        marks[name] = (
            own.speed_up,
            own.speed_up * own.speed_margin,
            scores.get(key, 100) - loss,
            margin,
        )
    title = f'{METRICS[key]} on {len(search.reference.results)} pictures, less the loss'
    return plots.points(marks, 'Speed-up over stock (dotted: not scored)', title)
