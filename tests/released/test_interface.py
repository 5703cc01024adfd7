"""What the released manual shows stays: names, arguments, flags and configs may only be added."""

import argparse

import pytest
import torch

from tests.released import interface
from tests.released.interface import breaks, describe, describe_command, describe_op
from tests.released.recorded import read

# Each deliberate break: how its lines start in the failure of the test below, and words of its
# entry under "Upgrading" in CHANGELOG.md. For example:
#     'commands/mmdet-asap export: --size is gone': '`export --size` is now',
DELIBERATE = {
    'commands/mmdet-asap benchmark fps/--networks/default': '`--networks fp32 bf16`',
    'names/mmdet_asap.rescoring.attach_rescorer/sort/default': 'sorted by their new scores',
    'names/mmdet_asap.accelerated/sort_rescored/default': 'sorted by their new scores',
    'names/mmdet_asap.two_scale/sort_rescored/default': 'sorted by their new scores',
    'names/mmdet_asap.ASAPHook/()/sort_rescored/default': 'sorted by their new scores',
}

RELEASED = {**read('interface'), 'configs': read('configs')}


def losses(part):
    if part != 'configs':
        return breaks(RELEASED[part], interface.PARTS[part](), part)
    old, names = RELEASED[part], interface.config_names()
    return [
        f'configs: {name} {"has another model" if name in names else "is gone"}'
        for name in old
        if name not in names or interface.model_section(name) != old[name]
    ]


@pytest.mark.parametrize('part', RELEASED)
def test_nothing_released_is_lost_but_on_purpose(part):
    lines = losses(part)
    assert [line for line in lines if not line.startswith(tuple(DELIBERATE))] == []
    changelog = ' '.join((interface.ROOT / 'CHANGELOG.md').read_text('utf-8').split())
    for start, entry in DELIBERATE.items():
        assert entry in changelog.partition('Upgrading')[2]
        assert not start.startswith(part) or any(line.startswith(start) for line in lines)


@pytest.mark.parametrize(
    ('function', 'loss'),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, None),
        (lambda a=0, b=1, c=2: 0, None),
        (lambda a, *, c=2: 0, 'b is gone'),
        (lambda x, b=1, *, c=2: 0, 'a is gone'),
        (lambda a, d=3, b=1, *, c=2: 0, 'b/position: 1 became 2'),
        (lambda a, b=5, *, c=2: 0, 'b/default: 1 became 5'),
        (lambda a, b, *, c=2: 0, 'b: default is gone'),
        (lambda a, *, b=1, c=2: 0, 'b: position is gone'),
        (lambda a, /, b=1, *, c=2: 0, 'a: keyword is gone'),
        (lambda a, b=1, *, c=2, d: 0, 'd is new, and required'),
    ],
)
def test_a_changed_function_is_judged(function, loss):
    assert_finds(loss, describe(lambda a, b=1, *, c=2: 0), describe(function))


def kind(*bases, **members):
    return type('Kind', bases, members)


@pytest.mark.parametrize(
    ('old', 'new', 'loss'),
    [
        (kind(__init__=lambda self, a: None), kind(__init__=lambda self, a, b=1: None), None),
        (kind(__init__=lambda self, a: None), kind(__init__=lambda self, b: None), 'a is gone'),
        (kind(ValueError), kind(Exception), 'ValueError is gone'),
    ],
)
def test_a_changed_class_is_judged(old, new, loss):
    assert_finds(loss, describe(old), describe(new))


@pytest.mark.parametrize(
    ('arguments', 'loss'),
    [
        ('Tensor a, int k, int more=0', None),
        ('int k, Tensor a', 'a/position: 0 became 1'),
        ('Tensor a, float k', 'int became float'),
        ('Tensor a, int k, int more', 'more is new, and required'),
    ],
)
def test_a_changed_schema_is_judged(arguments, loss):
    schemas = (f'space::op({text}) -> Tensor' for text in ('Tensor a, int k', arguments))
    assert_finds(loss, *(describe_op(torch._C.parse_schema(text)) for text in schemas))


def command(changes):
    """A program with the subcommand `run`. A change of None removes an argument."""
    parser = argparse.ArgumentParser()
    run = parser.add_subparsers(required=True).add_parser('run')
    usual = {'config': {}, '--size': dict(default=1, nargs='+'), '--mode': dict(choices='ab')}
    for name, options in {**usual, **changes}.items():
        if options is not None:
            run.add_argument(name, **options)
    return describe_command('program', lambda *argv: parser.parse_args(argv))


@pytest.mark.parametrize(
    ('changes', 'loss'),
    [
        ({'--new': {}, 'more': dict(nargs='?'), '--mode': dict(choices='abc')}, None),
        ({'--size': None, '--sizes': dict(default=1, nargs='+')}, '--size is gone'),
        ({'--size': dict(default=2, nargs='+')}, '1 became 2'),
        ({'--size': dict(default=1)}, 'many is gone'),
        ({'--size': dict(default=1, nargs='+', choices='1')}, 'choices is new'),
        ({'--mode': dict(choices='a')}, 'b is gone'),
        ({'--new': dict(required=True)}, '--new is new, and required'),
        ({'config': None}, 'argument 1 is gone'),
    ],
)
def test_a_changed_command_is_judged(changes, loss):
    assert_finds(loss, command({}), command(changes))


def assert_finds(loss, old, new):
    lines = breaks(old, new)
    assert any(loss in line for line in lines) if loss else not lines, lines
