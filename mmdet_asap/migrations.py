"""Opens the pickles of earlier releases. Nothing else knows the names that they hold.

The package asks `find_spec` for any module of its own that does not exist. The old module then
gives today's object for a name that has moved, or a stand-in that converts itself as it is loaded.
"""

import functools
import importlib.abc
import importlib.machinery
import pkgutil
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from .hosts import HOSTS, hosts_of
from .hosts.layers import pack
from .hosts.swap import class_without, mixin_of, new_module, swap
from .rescoring.final_scores import FinalScores


class _Converted:
    """The base of the mixins that leave a module once it is loaded."""

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        steps = [base for base in type(self).__mro__ if _Converted in base.__bases__]
        self.__class__ = class_without(self, _Converted)
        self.__setstate__(state)
        for step in reversed(steps):
            step.convert(self)  # type: ignore[attr-defined]

    def convert(self: Any) -> None:
        pass


@functools.cache
def _dropped(name: str) -> type:
    """A module may have several such mixins, so each needs a class."""
    return type(name, (_Converted,), {})


class _InFp32(_Converted):
    def convert(self: Any) -> None:
        self._was_in_fp32 = True


class _PreparedPart(_Converted):
    def convert(self: Any) -> None:
        """The part's path was not stored, so it gets one that gives its layers their old types."""
        precision, _, autocast, _ = vars(self).pop('_network_plan')
        precise = [vars(layer).pop('_was_in_fp32', False) for layer in self.modules()]
        path = 'head' if any(precise) else 'backbone' if autocast else 'other'
        names = [host.__name__.rpartition('.')[2] for host in hosts_of(self.modules())]
        host = (names or [name for name in HOSTS if name in sys.modules])[0]
        pack(path, self, mixin_of(f'{host}.layers'), precision)


def _score(detector: Any, old: Any, host: str) -> None:
    """Gives the detector the step that `old` held. Detections were not sorted by default."""
    mixin: Any = mixin_of(f'{host}.final_scores')
    given = {'rescorer': None, 'path': '', 'sort': False, 'score_thr': None, **vars(old)}
    detector.asap_final_scores = FinalScores(
        mixin.classes_of(detector),
        *(given['rescorer'], str(given['path']), bool(given['sort']), given['score_thr']),
    )
    swap(detector, mixin)


class _Patched(_Converted):
    """A detector or TTA model whose `predict` or `test_step` was replaced on the instance."""

    def convert(self: Any) -> None:
        if vars(self).pop('test_step', None):
            swap(self, mixin_of('mmdet.merged_scores'))
        old = vars(self).pop('predict', None)
        if old and not hasattr(old, 'scales'):
            _score(self, old, 'mmdet')
            old = old.inner
        if isinstance(old, _Patch):
            self.asap_two_scale = {k: vars(old)[k] for k in ('scales', 'nms_cfg', 'max_per_img')}
            swap(self, mixin_of('mmdet.two_scale'))
        elif old:  # the user's own, which the step was wrapped around
            self.predict = functools.partial(_scored_call, self, old)


def _scored_call(detector: Any, predict: Any, *args: Any, **kwargs: Any) -> Any:
    is_rescaled = args[2] if len(args) > 2 else kwargs.get('rescale', True)
    samples = predict(*args, **kwargs)
    return detector.finish(samples, is_rescaled) if detector.must_run_step() else samples


class _Patch:
    """What replaced such a method. It is loaded before the model that it refers to is filled."""

    inner = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        swap(state['detector'] if 'detector' in state else state['tta'], _Patched)


class _Hook:
    """A forward hook that held the step. It first meets its detector in a call or an `attach`."""

    refuse_export = None  # the detector's __prepare_scriptable__ was this method
    host = ''

    def asap_migrate(self, detector: Any) -> None:
        for key in [key for key, hook in detector._forward_hooks.items() if hook is self]:
            del detector._forward_hooks[key], detector._forward_hooks_with_kwargs[key]
            del detector.__prepare_scriptable__
            _score(detector, self, self.host)

    def __call__(self, detector: Any, args: Any, kwargs: Any, results: Any) -> None:
        self.asap_migrate(detector)
        if not detector.training and detector.must_run_step():
            images = [args[0] if args else kwargs['images']] * (self.host == 'torchvision')
            detector.finish(results, *images)


class _Detectron2Hook(_Hook):
    host = 'detectron2'


class _TorchvisionHook(_Hook):
    host = 'torchvision'


class _ScoreOptions(dict):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _PartPlan:
    def __new__(cls, *fields: Any) -> Any:
        return fields


def _new_head(stock: type, mixin: type | None) -> Any:
    return new_module(stock, mixin or 'mmdet.own_code')


def _fused(*names: str) -> dict[str, type]:
    return {f'Fused{name}': _dropped(name) for name in names}


def _same(home: str, *names: str) -> dict[str, str]:
    return {name: f'{home}:{name}' for name in names}


# For each module that is gone, what its names stand for: an object, or its 'module:name' today.
_OLD: dict[str, dict[str, Any]] = {
    'engine.hooks': _same('models.registered', 'ASAPHook'),
    'export.detector': _same('export', 'Found', 'load'),
    'hosts.detectron2.network': _fused('BasicBlock', 'BottleneckBlock', 'Conv2d', 'Stem'),
    'hosts.mmdet.blocks': _fused(
        'BasicBlock', 'Bottleneck', 'ConvModule', 'FPN', 'ResNet', 'RPNHead'
    ),
    'hosts.mmdet.box_head': _same('hosts.mmdet.roi_heads', 'BoxHeadMixin'),
    'hosts.mmdet.extractors': _same('hosts.mmdet.roi_heads', 'ExtractorMixin', 'RoIAlignMixin'),
    'hosts.mmdet.images': _same('hosts.mmdet.layers', 'InPlacePreprocessor'),
    'hosts.mmdet.mask_head': _same('hosts.mmdet.roi_heads', 'MaskHeadMixin'),
    'hosts.mmdet.network': {'StockTeacher': 'hosts.mmdet.layers:PackedDetector'},
    'hosts.network': {},
    'hosts.network.fusion': _fused('Linear', 'MaxPool', 'Sequential'),
    'hosts.network.parts': {
        'InBf16': _dropped('InBf16'),
        'InFp32': _InFp32,
        'PartPlan': _PartPlan,
        'PreparedPart': _PreparedPart,
    },
    'hosts.torchvision.network': _fused('BasicBlock', 'Body', 'Bottleneck'),
    'models.acceleration': _same('models', 'accelerate', 'accelerated'),
    'models.bbox_head': {'FastBBoxHead': 'hosts.mmdet.roi_heads:BoxHeadMixin'},
    'models.dense_heads': {
        'FastDenseHead': 'hosts.mmdet.dense_heads:DenseHeadMixin',
        'FastGFLHead': 'hosts.mmdet.dense_heads:GFLMixin',
        'FastTOODHead': 'hosts.mmdet.dense_heads:TOODMixin',
        'FastYOLOXHead': 'hosts.mmdet.dense_heads:YOLOXMixin',
    },
    'models.nms': _same('models', 'ASAPNMS', 'MaxPoolNMS', 'ProposalNMS'),
    'models.recipes': {'FastRPNHead': 'hosts.mmdet.rpn:RPNMixin', 'new_head': _new_head},
    'models.rpn_head': {**_same('models', 'ASAPRPNHead'), 'Plan': SimpleNamespace},  # a cache
    'models.two_scale': {**_same('models.registered', 'two_scale'), 'ScaledPredictor': _Patch},
    'ops.rule': {**_same('ops.nms_config', 'read_rule'), 'Rule': 'ops.nms_config:NMSConfig'},
    'rescoring.detector': {
        **_same('acceleration', 'attach_rescorer', 'attach_thresholds'),
        '_RescoredMerge': _Patch,
        '_RescoredPredict': _Patch,
    },
    'rescoring.hooks': {'_Detectron2Hook': _Detectron2Hook, '_TorchvisionHook': _TorchvisionHook},
    'rescoring.options': {'ScoreOptions': _ScoreOptions},
    'shipped': _same('engine.configs', 'config'),
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        names = _OLD[self.__name__.partition('.')[2]]
        if name not in names:
            raise AttributeError(f'module {self.__name__!r} has no attribute {name!r}')
        target = names[name]
        return (
            pkgutil.resolve_name(f'{__package__}.{target}') if isinstance(target, str) else target
        )


class _Loader(importlib.abc.Loader):
    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    is_old = name.partition('.')[2] in _OLD
    return importlib.machinery.ModuleSpec(name, _Loader(), is_package=True) if is_old else None
