"""Imports point down the package's layers, and the lower ones know no framework."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / 'mmdet_asap'
# The names of one layer do not import each other.
LAYERS = [
    ['__main__', 'migrations'],
    ['cli'],
    ['demo'],
    ['measure'],
    ['export'],
    ['predict'],
    ['engine'],
    ['stack'],
    ['models'],
    ['acceleration'],
    ['hosts'],
    ['layers', 'rescoring'],
    ['stages', 'coco'],
    ['ops'],
    ['files'],
    ['errors'],
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
FRAMEWORKS = {'mmdet', 'mmcv', 'mmengine', 'detectron2', 'torchvision'}
MODULES = {
    '.'.join(path.relative_to(PACKAGE).with_suffix('').parts): path
    for path in sorted(PACKAGE.rglob('*.py'))
    if path != PACKAGE / '__init__.py'
}


def imports(module, source):
    """The absolute name of everything that a module imports, anywhere in it."""
    package = f'mmdet_asap.{module}'.rpartition('.')[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name('.' * node.level + (node.module or ''), package)
            yield from (f'{base}.{alias.name}' for alias in node.names)


def faults(module, source):
    own = module.partition('.')[0]
    has_no_host = own in ('ops', 'stages', 'layers', 'coco', 'acceleration') or (
        own == 'hosts' and module.split('.')[1] not in FRAMEWORKS
    )
    for name in imports(module, source):
        top, other, *_ = *name.split('.'), ''
        if top in FRAMEWORKS and has_no_host:
            yield name
        elif top == 'mmdet_asap' and other in DEPTH and other != own:
            if DEPTH[other] <= DEPTH[own]:
                yield name


def test_no_import_points_up_or_reaches_a_framework_from_below():
    found = {module: list(faults(module, path.read_text())) for module, path in MODULES.items()}
    assert {module: names for module, names in found.items() if names} == {}
    assert {module.partition('.')[0] for module in MODULES} == set(DEPTH)


@pytest.mark.parametrize(
    ('module', 'source'),
    [
        ('stages.dense', 'from mmengine.structures import InstanceData'),
        ('ops.runtime.build', 'def f():\n    from ...stages import propose'),
        ('hosts.swap', 'import mmdet'),
        ('hosts.mmdet.rpn', 'from mmdet_asap import models'),
        ('files', 'from . import ops'),
    ],
)
def test_a_wrong_import_is_noticed(module, source):
    assert list(faults(module, source))
