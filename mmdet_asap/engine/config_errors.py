"""Names the mistakes of a config that show only when its parts are built or run."""

import difflib
import re
import textwrap
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest.mock import patch

from mmengine import Registry

from mmdet_asap.errors import ASAPError, InputError

_LIBRARIES = ('mmengine', 'mmcv', 'mmdet', 'mmdet_asap', 'torch')
_REGISTRY = 'mmengine.registry.build_functions'
_RUNNER_STEPS = re.compile(r'__init__|from_cfg|build_\w+')
_BAD_CALL = re.compile(r"unexpected keyword argument '(\w+)'|missing \d+ required")
_OUR_ARGUMENTS = ('rescorer', 'sort_rescored', 'final_score_thr', 'gamma', 'network', 'base_type')


@contextmanager
def config_errors() -> Iterator[None]:
    """Turns a mistyped name or a refused setting into one line. Enter it before `data_errors`.

    An error in the user's own code keeps its traceback.
    """
    # Many builders look a name up themselves, and then fail on the None without naming it.
    missed: list[tuple[Registry, str]] = []

    def get(registry: Registry, key: str, stock: Any = Registry.get) -> Any:
        found = stock(registry, key)
        missed[:] = [(registry, key)] if found is None else []
        return found

    try:
        with patch.object(Registry, 'get', get):
            yield
    except ASAPError:
        raise
    except Exception as error:  # A constructor can raise anything.
        if missed and (missed[0][1] in str(error) or 'None' in str(error)):
            raise InputError(_unknown_type(*missed[0])) from error
        fault = _fault(error, [frame for frame, _ in traceback.walk_tb(error.__traceback__)])
        if fault is None:
            raise
        raise InputError(fault) from error


def _module(frame: FrameType) -> str:
    return frame.f_globals.get('__name__', '')


def _fault(error: Exception, frames: list[FrameType]) -> str | None:
    last = frames[-1]
    text = str(error.args[0]) if isinstance(error, KeyError) and error.args else str(error)
    text = textwrap.shorten(text, 300).rstrip('.')
    bad_call = _BAD_CALL.search(text) if isinstance(error, TypeError) else None
    if isinstance(error, OSError | MemoryError):
        return None
    if not bad_call and _module(last).partition('.')[0] not in _LIBRARIES:
        return None
    if isinstance(error, NameError) and _module(last) == 'mmcv.ops.nms':
        return f"There is no NMS of the type {error.name!r}. Set nms.type to 'nms' or 'soft_nms'."
    if bad_call and 'mmcv.ops.nms' in map(_module, frames):
        return f'{text}. Correct the settings under nms in the config.'
    if _module(last).endswith('num_class_check_hook'):
        return f'{text}. Make num_classes and metainfo.classes agree.'

    steps = [f.f_code.co_name for f in frames if _module(f) == 'mmengine.runner.runner']
    if 'resume' in steps:
        return f'The checkpoint does not fit this training ({text}). Resume with its own config.'
    builds = [frame.f_locals.get('cfg') for frame in frames if _module(frame) == _REGISTRY]
    kinds = [cfg['type'] for cfg in builds if isinstance(cfg, Mapping) and 'type' in cfg]
    kind = getattr(kinds[-1], '__name__', kinds[-1]) if kinds else None
    if bad_call and bad_call[1] in _OUR_ARGUMENTS and _is_detector(frames):
        return (
            f'{kind} takes no {bad_call[1]}. Set model.type to '
            f"'mmdet_asap.accelerated', and model.base_type to {kind!r}."
        )
    if builds or any(map(_RUNNER_STEPS.fullmatch, steps)):
        if not text or (isinstance(error, KeyError) and ' ' not in text):
            # A bare `assert` or look-up says nothing, but its line does.
            line = traceback.extract_tb(error.__traceback__)[-1].line
            text = f'{type(error).__name__}({text}) at `{line}`'
        return f'Cannot build {kind or "the run"}: {text}. Correct its settings in the config.'
    if isinstance(error, AttributeError) and _module(last) == 'mmengine.config.config':
        return f'The config lacks the key {last.f_locals.get("name")!r}. Add it.'
    return None


def _is_detector(frames: list[FrameType]) -> bool:
    from mmdet.models import BaseDetector

    built = [frame.f_locals.get('obj_cls') for frame in frames if _module(frame) == _REGISTRY]
    return bool(built) and isinstance(built[-1], type) and issubclass(built[-1], BaseDetector)


def _unknown_type(registry: Registry, name: str) -> str:
    if '.' not in name and registry.get(f'mmdet.{name}'):
        return f"The type {name!r} is MMDetection's. Set default_scope='mmdet' in the config."
    known = {*registry.module_dict, *registry.root.module_dict}
    scope, dot, bare = name.rpartition('.')
    if scope == 'mmdet_asap':
        known = set(dir(__import__(scope)))
    close = [other for other in known if other.lower() == bare.lower()]
    close += difflib.get_close_matches(bare, known, n=1)
    hint = f'Did you mean {scope + dot + close[0]!r}? If' if close else 'Check its spelling. If'
    return (
        f'The type {name!r} is not in the {registry.name} registry. '
        f'{hint} it is your own, list its module in custom_imports.'
    )
