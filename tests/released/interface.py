"""Describes the documented interface as nested facts, and finds those that a later one has lost."""

import argparse
import importlib
import inspect
import os
import re
import runpy
import sys
import warnings
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from mmdet import registry
from mmengine import Config

import mmdet_asap

from .runs import run_command

ROOT = Path(mmdet_asap.__file__).resolve().parents[1]
# What the manual shows, by module. Every other name may change freely.
_NAMES = {
    '': """ASAPHook ASAPNMS ASAPRPNHead MaxPoolNMS accelerate accelerated config
        merge_results_by_nms two_scale""",
    '.ops': """asap_nms batched_nms multiclass_nms neighbor_table nms paste_masks paste_masks_rle
        roi_align rpn_proposals select soft_nms""",
    '.stages': """BoxSettings CellCoder CornerCoder DeltaCoder DenseSettings DistanceCoder
        DistributionCoder HostCoder dense_detections final_boxes per_image point_level read_rule""",
    '.rescoring': 'attach_rescorer attach_thresholds',
    '.export': 'load',
    '.errors': 'InputError',
    '.demo': 'checkpoint data_root',
}
_NAMED_IN_CONFIGS = ('mmdet_asap.engine.allow_list',)
# Those that a user's .pt2 file may hold.
_OPS = """asap_nms box_detections dense_detections maxpool multiclass_nms nms paste_masks roi_align
    rpn_proposals select""".split()
_BASES = 'ValueError RPNHead Hook'.split()
# The manual gives these all the flags of MMDetection's scripts.
_AS_IN_MMDET = 'mmdet-asap test', 'mmdet-asap train'
_VARIABLES = """MMDET_ASAP_CACHE MMDET_ASAP_CUDA XDG_CACHE_HOME CXX MAX_JOBS FORCE_CUDA CUDA_HOME
    TORCH_CUDA_ARCH_LIST NNODES NODE_RANK MASTER_ADDR PORT PYTHON""".split()
_DEMANDS = ('required', 'choices')  # unlike other facts, these break a caller by appearing


def breaks(old, new, path=''):
    """A line for each fact of `old` that `new` lacks or changes, and for each new demand."""
    if isinstance(old, list):
        return [f'{path}: {item} is gone' for item in old if item not in new]
    if not isinstance(old, dict):
        return [] if old == new else [f'{path}: {old} became {new}']
    lines = []
    for key, value in old.items():
        if key in new:
            lines += breaks(value, new[key], f'{path}/{key}')
        elif key != 'required':
            lines.append(f'{path}: {key} is gone')
    for key in new.keys() - old.keys():
        if key in _DEMANDS:
            lines.append(f'{path}: {key} is new')
        elif isinstance(new[key], dict) and new[key].get('required') is True:
            lines.append(f'{path}: {key} is new, and required')
    return lines


def in_manual(facts):
    """Drops the commands, flags, choices and settings that no user page shows."""
    pages = [ROOT / 'README.md', *ROOT.glob('docs/*.md'), *ROOT.glob('examples/*/*.*')]
    text = ' '.join(page.read_text('utf-8') for page in pages if page.name != 'how-it-works.md')
    words = set(re.findall(r'[\w-]+', text))

    def shown(arguments):
        return {
            key: own
            for key, own in arguments.items()
            if key in words or key.startswith('argument') or own.get('required') or key == '**'
        }

    for name, own in facts['names'].items():
        if name.startswith('mmdet_asap.stages.') and '()' in own:
            own['()'] = shown(own['()'])
    commands = facts['commands']
    commands['make'] = [target for target in commands['make'] if f'make {target}' in text]
    commands['scripts'] = [script for script in commands['scripts'] if script in text]
    for name, own in list(commands.items()):
        if name.startswith('tools/') and name not in text:
            del commands[name]
        elif isinstance(own, dict) and 'runs' not in own and name not in _AS_IN_MMDET:
            commands[name] = shown(own)
    return facts


def public_objects():
    """One that is gone is left out."""
    found = {}
    for suffix, own in _NAMES.items():
        module = importlib.import_module(f'mmdet_asap{suffix}')
        present = (name for name in own.split() if hasattr(module, name))
        found.update({f'{module.__name__}.{name}': getattr(module, name) for name in present})
    return found


def names():
    found = {path: describe(value) for path, value in public_objects().items()}
    found['modules'] = [importlib.import_module(name).__name__ for name in _NAMED_IN_CONFIGS]
    return found


def describe(value):
    """Of a class, the manual shows only how to make one, and what it is a kind of."""
    if not isinstance(value, type):
        return _parameters(value)
    facts = {'bases': [base.__name__ for base in value.__mro__[1:] if base.__name__ in _BASES]}
    return facts if issubclass(value, Exception) else {**facts, '()': _parameters(value)}


def _parameters(function):
    facts = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        stars = {parameter.VAR_POSITIONAL: '*', parameter.VAR_KEYWORD: '**'}.get(parameter.kind)
        own = facts[stars or parameter.name] = {}
        if stars:
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            own['position'] = position
        if parameter.kind != parameter.POSITIONAL_ONLY:
            own['keyword'] = True
        if parameter.default is parameter.empty:
            own['required'] = True
        else:
            own['default'] = _shown(parameter.default)
    return facts


def _shown(default):
    """The name of a function, and the fields of a coder, are no part of the interface."""
    return type(default).__name__ if callable(default) or is_dataclass(default) else repr(default)


def schemas():
    mmdet_asap.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)  # loads the ops
    return {name: describe_op(getattr(torch.ops.mmdet_asap, name).default._schema) for name in _OPS}


def describe_op(schema):
    facts = {'returns': ', '.join(str(result.type) for result in schema.returns)}
    for position, argument in enumerate(schema.arguments):
        own = facts[argument.name] = {'type': str(argument.type)}
        if not argument.kwarg_only:
            own['position'] = position
        if argument.has_default_value():
            own['default'] = repr(argument.default_value)
        else:
            own['required'] = True
    return facts


def registries():
    """Each registry's names for public classes and functions."""
    public = list(public_objects().values())
    homes = {'mmdet.MODELS': registry.MODELS, 'mmdet.HOOKS': registry.HOOKS}
    return {
        label: sorted(name for name, value in home.module_dict.items() if value in public)
        for label, home in homes.items()
    }


def commands():
    found = describe_command('mmdet-asap', run_command)
    export = partial(runpy.run_module, 'mmdet_asap.demo.export', run_name='__main__')
    found.update(describe_command('python -m mmdet_asap.demo.export', partial(_started, export)))
    for path in sorted(ROOT.glob('tools/*.py')):
        start = partial(_started, partial(runpy.run_path, str(path), run_name='__main__'))
        parser = _parser_behind(start)
        # Most are another way to start a subcommand.
        found[f'tools/{path.name}'] = (
            {'runs': parser.prog} if parser.prog in found else _arguments(parser)
        )
    scripts = [path for path in sorted(ROOT.glob('tools/*.sh')) if os.access(path, os.X_OK)]
    found['scripts'] = [f'tools/{path.name}' for path in scripts]
    found['make'] = re.findall(r'^([a-z][\w-]*):(?!=)', (ROOT / 'Makefile').read_text(), re.M)
    return found


def _started(program, *argv):
    with mock.patch.object(sys, 'argv', ['program', *argv]):
        program()


def describe_command(name, start):
    """The command that `start(*argv)` runs, and its subcommands."""
    arguments = _arguments(_parser_behind(start))
    found = {name: arguments}
    for choice in arguments.get('argument 1', {}).get('choices', ()):
        found.update(describe_command(f'{name} {choice}', partial(start, choice)))
    return found


def _parser_behind(start):
    """The parser that answers --help, wherever the program builds it."""
    answer = mock.patch.object(argparse.ArgumentParser, 'print_help', autospec=True)
    with answer as print_help, mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.simplefilter('ignore')  # runpy warns of a module that is already imported
        with suppress(SystemExit):
            start('--help')
    return print_help.call_args.args[0]


def _arguments(parser):
    facts, positionals = {}, 0
    for action in parser._actions:
        counts = {None: [1], '?': [0, 1], '*': [0, 1, 'many'], '+': [1, 'many'], 'A...': [1]}
        own = {'values': counts.get(action.nargs, [action.nargs])}
        if action.required and (action.option_strings or 0 not in own['values']):
            own['required'] = True
        elif action.default != argparse.SUPPRESS:
            own['default'] = repr(action.default)
        if action.const is not None:
            own['alone'] = repr(action.const)
        if action.choices:
            own['choices'] = list(action.choices)
        positionals += not action.option_strings
        facts.update(dict.fromkeys(action.option_strings or [f'argument {positionals}'], own))
    return facts


def variables():
    """The environment variables that the package or its shell scripts name in code."""
    sources = [*ROOT.glob('mmdet_asap/**/*.py'), *ROOT.glob('tools/*.sh')]
    text = ''.join(path.read_text('utf-8') for path in sources)
    return [name for name in _VARIABLES if f"'{name}'" in text or f'${{{name}' in text]


def config_names():
    return sorted(str(path.relative_to(ROOT / 'configs')) for path in ROOT.glob('configs/**/*.py'))


def model_section(name):
    """With all that it inherits. It is None for a base that has no model."""
    return _plain(Config.fromfile(mmdet_asap.config(name)).get('model'))


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if key != '_scope_'}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


PARTS = {part.__name__: part for part in (names, schemas, registries, commands, variables)}
