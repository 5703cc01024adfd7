"""Builds MMDetection's stock configs, and reports what `accelerate` does to each.

For one config of each accelerated head class, it compares the detections and masks with stock's.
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
import re
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import mmdet
import torch
from mmdet.models import BaseDetector, BaseRoIExtractor, FCNMaskHead, MaskFormerFusionHead
from mmdet.models.dense_heads import (
    CentripetalHead,
    CornerHead,
    GuidedAnchorHead,
    SOLOHead,
    SSDHead,
)
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine import Config, DefaultScope
from mmengine.logging import MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.structures import InstanceData
from rich.progress import track
from torch import Tensor, nn

from mmdet_asap import accelerate, explain
from mmdet_asap.engine.configs import sections
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign, replacing
from mmdet_asap.hosts.mmdet.table import accelerate_stages, stage_parts, with_test_cfg
from mmdet_asap.hosts.swap import stock_class
from mmdet_asap.hosts.table import Row, replace
from mmdet_asap.layers.tensors import floats

STOCK = Path(mmdet.__file__).parent / '.mim'
IMAGE_SIZE = (384, 384)  # the least that every neck and head takes
LAYERS_SIZE = (128, 256)
ROI_PARTS = BaseRoIExtractor, FCNMaskHead
LAYOUTS = torch.contiguous_format, torch.channels_last
ROI_IMAGE_SIZE = 160, 224
ROI_META = dict(ori_shape=(100, 140), scale_factor=(1.6, 1.6))
ROIS = 12
# These jobs add in another order than stock, where the others only choose and decode.
ROUNDING = re.compile('attention|decoder|masks')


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
    for outcome in map(Outcome.of, accelerate_stages(model)):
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


@torch.no_grad()
def gives_stock_results(ours: Any, stock: Any, cfg: Any) -> bool:
    """Whether an RoI part gives, in both layouts, what `stock` gives for contiguous input."""
    if isinstance(stock, FCNMaskHead):
        wanted = _masks(stock, cfg, LAYOUTS[0])
        # A pixel within rounding of the threshold may fall on either side.
        return bool(wanted.any()) and all(
            (_masks(ours, cfg, layout) != wanted).sum() <= 2 for layout in LAYOUTS
        )
    wanted = _features(stock, LAYOUTS[0])
    allowed = 1e-5 * (wanted.max() - wanted.min())
    return bool(allowed > 0) and all(
        (_features(ours, layout) - wanted).abs().max() <= allowed for layout in LAYOUTS
    )


def _features(extractor: Any, layout: torch.memory_format) -> Tensor:
    channels = extractor.out_channels
    if getattr(extractor, 'aggregation', '') == 'concat':
        channels //= extractor.num_inputs
    sizes = [
        (-(-ROI_IMAGE_SIZE[0] // s), -(-ROI_IMAGE_SIZE[1] // s)) for s in extractor.featmap_strides
    ]
    maps = [_noise((2, channels, *size), layout) for size in sizes]
    return extractor(maps, torch.column_stack([torch.arange(ROIS) % 2, _boxes()]))


def _masks(head: Any, cfg: Any, layout: torch.memory_format) -> Tensor:
    channels = 1 if head.class_agnostic else head.num_classes
    results = InstanceData(bboxes=_boxes(), labels=torch.arange(ROIS) % head.num_classes)
    logits = _noise((ROIS, channels, 28, 28), layout)
    return head.predict_by_feat([logits], [results], [ROI_META], cfg, rescale=True)[0].masks


def _boxes() -> Tensor:
    """From 8 to 800 pixels wide, so that every level gets some, and some leave the image."""
    corners = 80 + 20 * _noise((ROIS, 2))
    half = 4 * torch.logspace(0, 2, ROIS)[:, None] * torch.tensor([1, 0.7])
    return torch.cat([corners - half, corners + half], 1)


@functools.lru_cache(maxsize=32)
def _noise(shape: tuple[int, ...], layout: torch.memory_format = LAYOUTS[0]) -> Tensor:
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return noise.contiguous(memory_format=layout)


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
    if hasattr(model, 'panoptic_head'):
        # Mask2Former's decoder thresholds its masks, so rounding before it can change a query.
        # Both runs get our deformable attention, which DINO's comparison checks.
        replace(part for part in stage_parts(model) if part.stage == 'attention')
    image = torch.zeros(1, 3, *IMAGE_SIZE)
    sample = sample_of(IMAGE_SIZE)
    try:
        # An untrained backbone gives nearly flat features, and so tied scores.
        features = tuple(torch.randn_like(level) for level in model.extract_feat(image))
        model.extract_feat = lambda inputs: features
        stock = model.predict(image, [copy.deepcopy(sample)])[0]
    except RuntimeError as error:
        if 'implementation for device cpu not found' in str(error):
            return None
        raise
    slack = 100 if any(ROUNDING.search(row.ours) for row in accelerate_stages(model)) else 1
    ours = model.predict(image, [copy.deepcopy(sample)])[0]
    is_equal = are_equal(stock.pred_instances, ours.pred_instances, slack)
    if 'pred_panoptic_seg' in stock:
        is_equal &= have_same_pixels(
            stock.pred_panoptic_seg.sem_seg, ours.pred_panoptic_seg.sem_seg
        )
    return len(stock.pred_instances), is_equal


@torch.no_grad()
def make_it_detect(head: Any) -> None:
    """Removes what keeps an untrained stock head from finding anything on a CPU."""
    if isinstance(head, GuidedAnchorHead):
        head.training = True  # its masked convolution runs on GPUs only
    if isinstance(head, SSDHead):
        head.loss_cls = None  # MMDetection 3.3.0 reads it, and fails, in SSD's predict
    if isinstance(head, SOLOHead):  # some hundred candidates, as stock makes a mask for each
        head.conv_cls.bias.fill_(-1)
        head.test_cfg.score_thr = 0.5
    if isinstance(head, MaskFormerFusionHead):
        head.test_cfg.update(instance_on=True, panoptic_on=True, object_mask_thr=0, iou_thr=0)
    if isinstance(getattr(head, 'level_embed', None), nn.Parameter):  # `init_weights` would fill it
        head.level_embed.normal_()
    if isinstance(head, CornerHead):  # a pair of corners must agree on class and embedding
        head.test_cfg.distance_threshold = 100
        for heat in (*head.tl_heat, *head.br_heat):
            heat[-1].conv.weight.mul_(0.1)
            heat[-1].conv.bias[1:] = -20
    if isinstance(head, CentripetalHead):  # corners must point at a common centre
        for shift in (*head.tl_centripetal_shift, *head.br_centripetal_shift):
            shift[-1].conv.weight.zero_()
            shift[-1].conv.bias.fill_(2)


def are_equal(stock: InstanceData, ours: InstanceData, slack: float = 1) -> bool:
    """The same detections, to `slack` times 0.001 pixel and 1e-6 of score. Tied ones may swap."""
    if len(stock) != len(ours) or set(stock.keys()) != set(ours.keys()):
        return False
    same = (
        (stock.labels[:, None] == ours.labels)
        & ((stock.scores[:, None] - ours.scores).abs() <= 1e-6 * slack)
        & ((stock.bboxes[:, None] - ours.bboxes).abs().amax(2) <= 1e-3 * slack)
    )
    if 'masks' in stock:
        for i, j in same.nonzero().tolist():
            same[i, j] = have_same_pixels(stock.masks[i], ours.masks[j])
    is_sorted = bool((stock.scores.diff() <= 0).all())  # MaskFormer's are in no order
    in_order = not is_sorted or torch.allclose(stock.scores, ours.scores, rtol=0, atol=1e-6 * slack)
    return in_order and bool(same.any(0).all() and same.any(1).all())


def have_same_pixels(stock: Tensor, ours: Tensor) -> bool:
    """One pixel in 5,000 may differ, as an untrained mask has many near its threshold."""
    return stock.shape == ours.shape and int((stock != ours).sum()) <= stock.numel() / 5000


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
