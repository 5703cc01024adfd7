"""Builds MMDetection's stock configs, and reports what `accelerate` does to each.

For one config of each accelerated head class, it also compares the detections with stock's.
It compares every accelerated RoI extractor and mask head with stock too, in both memory layouts,
and each class of layer under `network`.
Nothing is downloaded: weights are left unset, or random for the comparison.
"""

import argparse
import contextlib
import copy
import functools
import json
import logging
import math
import os
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mmdet
import torch
from mmdet.models import BaseDetector, BaseRoIExtractor, FCNMaskHead
from mmdet.models.dense_heads import CentripetalHead, CornerHead, GuidedAnchorHead, SSDHead
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData
from rich.progress import track
from torch import nn

from mmdet_asap import accelerate, explain
from mmdet_asap.engine.configs import sections
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign, replacing
from mmdet_asap.hosts.mmdet.table import accelerate_stages, with_test_cfg
from mmdet_asap.hosts.swap import stock_class
from mmdet_asap.hosts.table import Row
from mmdet_asap.layers.tensors import floats
from mmdet_asap.measure.roi_parity import gives_stock_results

STOCK = Path(mmdet.__file__).parent / '.mim'
IMAGE_SIZE = (384, 384)  # the least that every neck and head takes
LAYERS_SIZE = (128, 256)
ROI_PARTS = BaseRoIExtractor, FCNMaskHead


class Outcome(NamedTuple):
    path: str
    head: str
    extent: str
    reason: str

    @classmethod
    def of(cls, row: Row) -> 'Outcome':
        extents = {row.stage: 'whole', 'NMS': 'nms', 'RoIAlign layers': 'layers', '': 'stock'}
        return cls(row.path, row.kind, extents[row.ours], row.reason)


class Entry(NamedTuple):
    config: str
    detector: str = ''
    has_rpn: bool = False
    outcomes: Sequence[Outcome] = ()
    failure: str = ''  # why it does not build
    roi_parts: Sequence[tuple[Outcome, bool]] = ()  # each with whether it gives stock's results
    classes: Sequence[str] = ()

    @property
    def verdict(self) -> str:
        extents = {outcome.extent for outcome in self.outcomes}
        if self.failure:
            return 'Do not build here'
        if extents <= {'stock'}:
            return 'Left stock'
        if 'stock' in extents:
            return 'Some heads left stock'
        return 'Every head whole' if extents == {'whole'} else 'Every head, some in their NMS only'


def model_config(name: str) -> Any:
    model = Config.fromfile(STOCK / 'configs' / name).get('model')
    for section in list(sections(model)):
        if isinstance(section.get('teacher_config'), str):
            section['teacher_config'] = Config.fromfile(STOCK / section['teacher_config'])
        # Teachers and StrongSORT's linker load these as they are built.
        if 'teacher_ckpt' in section:
            section['teacher_ckpt'] = None
        if section.get('type') == 'AppearanceFreeLink':
            section['checkpoint'] = None
        if section.get('use_torchvision'):  # mmcv's own RoIAlign gives the same
            section['use_torchvision'] = False
        if section.get('type') == 'MMSyncBN':  # it needs a process group
            section['type'] = 'BN'
    return model


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """Parameters go to the meta device. Anchors and other plain tensors stay real."""
    hook = nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, value: nn.Parameter(value.to('meta'), value.requires_grad)
    )
    try:
        yield
    finally:
        hook.remove()


@torch.no_grad()
def survey(name: str) -> Entry | None:
    """None for a file that holds no model."""
    try:
        cfg = model_config(name)
        if cfg is None:
            return None
        with without_weights():
            model = MODELS.build(cfg)
    except Exception as error:
        cause = f'{type(error).__name__}: {error}'.replace(str(STOCK), '.')
        return Entry(name, failure=textwrap.shorten(cause, 130))
    stock = stock_roi_parts(model)
    heads, roi_parts = [], []
    rows = (row for row in accelerate_stages(model) if row.stage != 'attention')  # no head
    for outcome in map(Outcome.of, rows):
        if outcome.path not in stock:
            heads.append(outcome)
        else:
            arguments = model.get_submodule(outcome.path), *stock[outcome.path]
            roi_parts.append(
                (outcome, outcome.extent == 'stock' or gives_stock_results(*arguments))
            )
    has_rpn = any('rpn_head' in path for path, _ in model.named_modules())
    return Entry(name, type(model).__name__, has_rpn, heads, '', roi_parts, layer_classes(model))


def layer_classes(model: nn.Module) -> list[str]:
    """Returns the names of the classes that define a `forward` in a detector's layers."""
    if not (isinstance(model, BaseDetector) and hasattr(model, 'backbone')):
        return []
    forwards = {stock_class(m).forward for m in model.modules() if list(m.parameters())}
    return sorted({forward.__qualname__.partition('.')[0] for forward in forwards})


def stock_roi_parts(model: nn.Module) -> dict[str, tuple[nn.Module, Any]]:
    """Returns a copy of each RoI extractor and mask head by its path, with its test config."""
    stock = {}
    for path, part, cfg in with_test_cfg(model):
        if isinstance(part, BaseRoIExtractor):  # pasting masks needs no weights, but pooling may
            for weight in part.to_empty(device='cpu').parameters():
                weight.normal_(std=0.01)
        if isinstance(part, ROI_PARTS):
            stock[path] = copy.deepcopy(part.eval()), cfg
    return stock


@functools.cache
@torch.no_grad()
def compare(name: str) -> tuple[int, bool] | None:
    """How many detections the stock model makes, and whether the accelerated one makes the same.

    None if the stock model needs an op that mmcv has only for GPUs.
    """
    torch.manual_seed(0)
    cfg = model_config(name)
    for section in sections(cfg.test_cfg):
        if 'score_thr' in section:
            section['score_thr'] = 1e-3  # an untrained head is sure of nothing
    if 'roi_head' in cfg and cfg.test_cfg.get('rpn'):
        cfg.test_cfg.rpn.max_per_img = 50  # some heads run convolutions on every proposal
    model = revert_sync_batchnorm(MODELS.build(cfg))
    model.eval()  # it returns None in distillation models
    for module in model.modules():
        make_it_detect(module)
    image = torch.zeros(1, 3, *IMAGE_SIZE)
    sample = sample_of(IMAGE_SIZE)
    try:
        # An untrained backbone gives nearly flat features, and so tied scores.
        features = tuple(torch.randn_like(level) for level in model.extract_feat(image))
        model.extract_feat = lambda inputs: features
        stock = model.predict(image, [copy.deepcopy(sample)])[0].pred_instances
    except RuntimeError as error:
        if 'implementation for device cpu not found' in str(error):
            return None
        raise
    accelerate_stages(model)
    ours = model.predict(image, [copy.deepcopy(sample)])[0].pred_instances
    return len(stock), are_equal(stock, ours)


@torch.no_grad()
def make_it_detect(head: Any) -> None:
    """Removes what keeps an untrained stock head from finding anything on a CPU."""
    if isinstance(head, GuidedAnchorHead):
        head.training = True  # its masked convolution runs on GPUs only
    if isinstance(head, SSDHead):
        head.loss_cls = None  # MMDetection 3.3.0 reads it, and fails, in SSD's predict
    if isinstance(head, CornerHead):  # a pair of corners must agree on class and embedding
        head.test_cfg.distance_threshold = 100
        for heat in (*head.tl_heat, *head.br_heat):
            heat[-1].conv.weight.mul_(0.1)
            heat[-1].conv.bias[1:] = -20
    if isinstance(head, CentripetalHead):  # corners must point at a common centre
        for shift in (*head.tl_centripetal_shift, *head.br_centripetal_shift):
            shift[-1].conv.weight.zero_()
            shift[-1].conv.bias.fill_(2)


def are_equal(stock: InstanceData, ours: InstanceData) -> bool:
    """The same detections, to 0.001 pixel and 1e-6 of score. Tied ones may swap places."""
    if len(stock) != len(ours) or set(stock.keys()) != set(ours.keys()):
        return False
    same = (
        (stock.labels[:, None] == ours.labels)
        & ((stock.scores[:, None] - ours.scores).abs() <= 1e-6)
        & ((stock.bboxes[:, None] - ours.bboxes).abs().amax(2) <= 1e-3)
    )
    in_order = torch.allclose(stock.scores, ours.scores, rtol=0, atol=1e-6)
    return in_order and bool(same.any(0).all() and same.any(1).all())


@torch.no_grad()
def compare_layers(name: str) -> str:
    """Runs a config's layers with each `network`. Returns 'equal', or what went wrong."""
    torch.manual_seed(0)
    model = revert_sync_batchnorm(MODELS.build(model_config(name)))
    model.eval()
    calls: list[tuple[nn.Module, Any, Any]] = []
    parts = [model.get_submodule(row.path) for row in explain(model) if row.stage == 'layers']
    hooks = [
        part.register_forward_pre_hook(
            lambda *call: calls.append((call[0], *copy.deepcopy(call[1:]))), with_kwargs=True
        )
        for part in parts
    ]
    for module in model.modules():
        make_it_detect(module)
    for section in sections(model.test_cfg):
        section.update({key: 10 for key in ('nms_pre', 'max_per_img') if key in section})
    # What stops stock, such as an op for GPUs alone, only shortens the list of calls.
    with contextlib.suppress(Exception):
        model(torch.randn(2, 3, *LAYERS_SIZE), [sample_of(LAYERS_SIZE)] * 2, mode='tensor')
    for hook in hooks:
        hook.remove()
    expected = {}
    for part, args, kwargs in dict((call[0], call) for call in calls).values():
        with contextlib.suppress(Exception):
            expected[part] = args, kwargs, floats(part(*copy.deepcopy(args), **kwargs))
    for network, tolerance in (('fp32', 1e-3), ('bf16', math.inf)):
        accelerate(model, network=network)
        for part, (args, kwargs, maps) in expected.items():
            try:
                ours = floats(part(*copy.deepcopy(args), **kwargs))
            except RuntimeError as error:
                return f'{stock_class(part).__name__} in {network}: {error}'[:130]
            for own, stock in zip(ours, maps, strict=True):
                if own.dtype != stock.dtype or (own - stock).norm() > tolerance * stock.norm():
                    return f'{stock_class(part).__name__} differs in {network}'
    return 'equal' if expected else 'does not run on the CPU'


def sample_of(size: tuple[int, int]) -> DetDataSample:
    shapes = dict.fromkeys(('img_shape', 'pad_shape', 'batch_input_shape'), size)
    original, border = (size[0] // 2, size[1] // 2), [0, size[0], 0, size[1]]
    return DetDataSample(
        metainfo=dict(shapes, ori_shape=original, scale_factor=(2.0, 2.0), border=border)
    )


def report_layers(entries: Sequence[Entry]) -> bool:
    """Runs few configs that together hold every class of layer. Tells whether all were right."""
    unseen, rows = {name for entry in entries for name in entry.classes}, []
    for entry in track(sorted(entries, key=lambda e: len(e.config)), 'Layers', transient=True):
        if new := unseen.intersection(entry.classes):
            unseen -= new
            rows.append((entry.config, len(new), compare_layers(entry.config)))
    print_table(('With `network`', 'New classes', 'Outputs'), rows)
    return all(result in ('equal', 'does not run on the CPU') for *_, result in rows)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in [header, ['---'] * len(header), *rows]:
        print('|', ' | '.join(map(str, row)), '|')
    print()


def report(entries: Sequence[Entry]) -> None:
    verdicts = Counter(entry.verdict for entry in entries)
    with_rpn = Counter(entry.verdict for entry in entries if entry.has_rpn)
    rows = [(verdict, count, with_rpn[verdict]) for verdict, count in verdicts.most_common()]
    print_table(('Result', 'Configs', 'Of these, with an RPN'), rows)

    left: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in entries:
        for head, reason in {(o.head, o.reason) for o in entry.outcomes if o.extent == 'stock'}:
            left[reason][head] += 1
        if not entry.outcomes and not entry.failure:
            left['no dense head and no RoI box head'][entry.detector] += 1
    rows = [(reason, ', '.join(sorted(kinds)), kinds.total()) for reason, kinds in left.items()]
    print_table(('Left stock because', 'Kinds', 'Configs'), sorted(rows, key=lambda row: -row[2]))
    failures = Counter(entry.failure for entry in entries if entry.failure)
    print_table(('Does not build', 'Configs'), failures.most_common())


def report_roi_parts(entries: Sequence[Entry]) -> bool:
    """Whether every accelerated RoI extractor and mask head gave stock's results."""
    parts = [(o.head, o.extent, o.reason, equal) for e in entries for o, equal in e.roi_parts]
    rows = [
        (head, extent, reason, count, '' if extent == 'stock' else equal)
        for (head, extent, reason, equal), count in sorted(Counter(parts).items())
    ]
    print_table(('RoI part', 'Extent', 'Because', 'Modules', 'Equal in both layouts'), rows)
    return all(equal for *_, equal in parts)


def report_comparisons(entries: Sequence[Entry]) -> bool:
    """Whether every head class gave detections, and stock's."""
    users: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        for kind in {(o.head, o.extent) for o in entry.outcomes if o.extent != 'stock'}:
            users[kind].append(entry)
    rows = []
    for (head, extent), group in track(sorted(users.items()), 'Comparing', transient=True):
        names = sorted((entry.config for entry in group), key=lambda name: (len(name), name))
        runs = ((name, *result) for name in names if (result := compare(name)))
        rows.append((head, extent, len(group), *next(runs, ('none runs on the CPU', 0, False))))
    print_table(('Head', 'Extent', 'Configs', 'Compared on', 'Detections', 'Equal'), rows)
    return all(count > 0 and equal for *_, count, equal in rows)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('pattern', nargs='?', default='**/*.py', help="in MMDetection's configs/")
    parser.add_argument('--out', type=Path, help="a JSON file for every config's result")
    args = parser.parse_args(argv)
    paths = sorted((STOCK / 'configs').glob(args.pattern))
    names = [str(path.relative_to(STOCK / 'configs')) for path in paths if path.suffix == '.py']
    names = [name for name in names if not name.startswith(('_base_', 'common'))]
    if not names:
        parser.error(f'no config in {STOCK / "configs"} matches {args.pattern}')
    if args.out:
        try:
            check_output(args.out, paths)
            refuse_foreign(args.out, r'\A\[\n \{\n  "config": .*"has_rpn": ', 'a survey')
        except InputError as error:
            parser.error(str(error))

    with DefaultScope.overwrite_default_scope('mmdet'):
        surveyed = map(survey, track(names, 'Building', transient=True))
        entries = [entry for entry in surveyed if entry]
        if args.out:
            with replacing(args.out) as out:
                out.write_text(json.dumps([entry._asdict() for entry in entries], indent=1))
        report(entries)
        checks = report_roi_parts, report_comparisons, report_layers
        return 0 if all([check(entries) for check in checks]) else 1


if __name__ == '__main__':
    os.environ['HF_HUB_OFFLINE'] = '1'  # language models load their weights when they are built
    warnings.simplefilter('ignore')
    MMLogger.get_current_instance().setLevel(logging.ERROR)
    sys.exit(main())
