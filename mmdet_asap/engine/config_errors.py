"""Turns the failure of a config's part into one line, by looking for the cause in the config."""

import difflib
import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine import Registry, registry

import mmdet_asap
from mmdet_asap.engine.configs import sections
from mmdet_asap.errors import ASAPError, InputError

_LIBRARIES = ('mmengine', 'mmcv', 'mmdet', 'mmdet_asap', 'torch')
_OUR_KEYS = ('rescorer', 'sort_rescored', 'final_score_thr', 'gamma', 'network', 'base_type')
_REFUSALS = (AssertionError, AttributeError, KeyError, NameError, TypeError, ValueError)
_ROOTS = [each for each in vars(registry).values() if isinstance(each, Registry)]


@contextmanager
def config_errors(cfg: Any = None) -> Iterator[None]:
    """Names a mistyped type or a refused setting in `cfg`: a config, or a list of its sections.

    If the config has a class of the user's own, any other error keeps its traceback.
    """
    try:
        yield
    except ASAPError:
        raise
    except (json.JSONDecodeError, UnicodeDecodeError) as error:  # from a data set's own parser
        raise InputError(
            f'An annotation file is not UTF-8 JSON ({error}). Save it again.'
        ) from error
    except _REFUSALS as error:
        fault = _explain(error, [part for part in sections(cfg) if 'type' in part])
        if fault is None:
            raise
        raise InputError(fault) from error


def _explain(error: Exception, parts: list[dict[str, Any]]) -> str | None:
    if isinstance(error, NameError):  # mmcv finds an NMS with `eval`.
        if any(part['type'] == error.name for part in parts):
            return f"There is no NMS of the type {error.name!r}. Set it to 'nms' or 'soft_nms'."
        return None
    # Albumentations has its own names.
    foreign = list(sections([list(part.values()) for part in parts if part['type'] == 'Albu']))
    parts = [part for part in parts if part not in foreign]
    names = [part[key] for part in parts for key in ('type', 'base_type') if key in part]
    # Names in lower case are choices, such as 'soft_nms' or 'bilinear', and are in no registry.
    kinds = [(n, _find(n)) for n in names if not str(n).islower() or '.' in str(n)]
    for name, kind in kinds:
        if kind is None:
            return _unknown_type(name)
    for part in parts:
        key = next((key for key in _OUR_KEYS if key in part), None)
        home = getattr(_find(part['type']), '__module__', '')
        if key and home.startswith('mmdet.models.detectors'):
            return (
                f'{part["type"]} takes no {key}. Set model.type to '
                f"'mmdet_asap.accelerated', and model.base_type to {part['type']!r}."
            )
    homes = {str(getattr(kind, '__module__', '')).partition('.')[0] for _, kind in kinds}
    # A bare `assert` says nothing without its line, and a data loader's worker sends a traceback.
    if not homes.issubset(_LIBRARIES) or len(str(error).splitlines()) != 1:
        return None
    return f'The config does not run ({type(error).__name__}: {error}). Check what this names.'


def _find(name: Any) -> Any:
    """The class that a type stands for under the current scope, or None."""
    if not isinstance(name, str):
        return name
    scope = registry.DefaultScope.get_current_instance()
    for root in _ROOTS:
        if kind := root.children.get(scope and scope.scope_name, root).get(name):
            return kind
    # RoI layers are in no registry.
    return getattr(importlib.import_module('mmcv.ops'), name, None) if 'RoI' in name else None


def _unknown_type(name: str) -> str:
    scope, dot, bare = name.rpartition('.')
    if not scope and _find(f'mmdet.{name}'):
        return f"The type {name!r} is MMDetection's. Set default_scope='mmdet' in the config."
    tables = [table for root in _ROOTS for table in (root, *root.children.values())]
    known = dir(mmdet_asap) if scope == 'mmdet_asap' else [k for t in tables for k in t.module_dict]
    spellings = {other.lower(): other for other in known}
    close = difflib.get_close_matches(bare.lower(), spellings, n=1)
    hint = f'Did you mean {scope + dot + spellings[close[0]]!r}?' if close else 'Check its name.'
    return (
        f'The type {name!r} is in no registry. {hint} '
        'If it is your own, list its module in custom_imports.'
    )
