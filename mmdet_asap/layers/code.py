"""Reads which functions a method calls, to tell a library's own code from a user's.

We may skip a method, or run it on channels-last maps, only if all of it is as its library has it.
"""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

# Their functions are read. Those of the other libraries are taken on trust.
FRAMEWORKS = {'mmdet', 'mmcv', 'detectron2', 'torchvision'}
LIBRARIES = {*FRAMEWORKS, 'mmengine', 'fvcore', 'torch', 'numpy', 'mmdet_asap'}


@dataclass
class Code:
    """What some methods of a class reach."""

    names: set[str] = field(default_factory=set)  # the attributes and globals that they mention
    modules: set[str] = field(default_factory=set)  # where the things that they use are defined
    views: set[str] = field(default_factory=set)  # the classes and functions that call `view`
    writes_self: bool = False
    foreign: str = ''  # the first function that belongs to no library
    bindings: list[tuple[Mapping[str, Any], str, Any]] = field(default_factory=list)

    def is_current(self) -> bool:
        """Tells whether nothing that was read has been replaced since."""
        for space, name, value in self.bindings:  # `all` would take twice as long, at each image
            if (space[name] if name in space else None) is not value:
                return False
        return True


_known: dict[Any, Code] = {}


def read_code(kind: type, methods: frozenset[str], package: str = '', whole: bool = False) -> Code:
    """Follows the methods into the module-level functions that they call.

    Args:
        package: one more to count as a framework.
        whole: also follows them into the class's other methods.
    """
    key = kind, methods, package, whole
    code = _known.get(key)
    if code is None or not code.is_current():
        reader = _Reader(kind, package, whole)
        for name in sorted(methods):
            reader.method(name)
        code = _known[key] = reader.code
    return code


def is_library_code(value: Any, package: str = '') -> bool:
    """Tells whether a library defines a function, class or other callable."""
    home = home_of(value).partition('.')[0]
    if isinstance(value, FunctionType | MethodType | BuiltinFunctionType | type):
        return home in LIBRARIES or home == package or home in sys.stdlib_module_names
    # An object that Python's own library makes, such as a partial, may hold any code.
    return home in LIBRARIES or home in (package, 'typing') or hasattr(value, 'cache_info')


def is_ours(value: Any) -> bool:
    """Tells whether this is a callable of ours, such as a mixin's method or a benchmark's timer."""
    return callable(value) and home_of(value).startswith('mmdet_asap.')


def home_of(value: Any) -> str:
    """Returns the module that defines a callable. `functools.wraps` cannot disguise this."""
    if isinstance(value, partial) and is_ours(value.func):
        value = value.func
    if isinstance(value, FunctionType | MethodType):
        return getattr(value, '__globals__', {}).get('__name__', '')
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ or 'builtins'
    return (value if isinstance(value, type) else type(value)).__module__


class _Reader:
    def __init__(self, kind: type, package: str, whole: bool) -> None:
        self.kind, self.package, self.whole = kind, package, whole
        self.code = Code()
        self.seen: set[tuple[int, str]] = set()

    def method(self, name: str) -> None:
        for base in self.kind.__mro__:
            if base not in (nn.Module, object):
                self.look_up(base, name)
                own = inspect.unwrap(vars(base).get(name, id))
                if isinstance(own, FunctionType) and '__class__' not in own.__code__.co_freevars:
                    break  # it has no `super()`, which would reach the next base's version

    def look_up(self, owner: Any, name: str, mentioned: frozenset[str] = frozenset()) -> None:
        """Reads `owner.name`, and those of its own attributes that the caller has `mentioned`."""
        space = vars(owner)
        value = space.get(name)
        if (id(owner), name) not in self.seen:
            self.seen.add((id(owner), name))
            self.code.bindings.append((space, name, value))
            self.callable(value, f'{owner.__name__}.{name}')
        if isinstance(value, ModuleType | type):
            self.attributes(value, mentioned - {name})

    def attributes(self, owner: ModuleType | type, mentioned: frozenset[str]) -> None:
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        self.code.modules.add(home)
        if self.is_framework(home) or home == 'torch.nn.functional':
            for name in sorted(mentioned & vars(owner).keys()):
                self.look_up(owner, name, mentioned)

    def callable(self, value: Any, label: str) -> None:
        if isinstance(value, staticmethod | classmethod | property):
            value = value.fget if isinstance(value, property) else value.__func__
        if not callable(value):
            return
        self.code.modules.add(home := home_of(value))
        if not is_library_code(value, self.package):
            self.code.foreign = self.code.foreign or label
        elif isinstance(value, FunctionType):
            if self.is_framework(home) or home.startswith('torch.nn.modules.'):
                self.function(value, home)
            self.callable(getattr(value, '__wrapped__', None), label)

    def function(self, function: FunctionType, home: str) -> None:
        parts = list(_nested(function.__code__))
        names = frozenset(name for part in parts for name in part.co_names)
        self.code.names |= names
        if self.is_framework(home):
            if names & {'view', 'view_as'}:
                self.code.views.add(function.__qualname__.partition('.')[0])
            self.code.writes_self |= self.whole and any(map(_writes_self, parts))
        # mmcv names its NMS by a string.
        words = names.union(word for word in parts[0].co_consts if isinstance(word, str))
        for name in sorted(words & function.__globals__.keys()) if home in sys.modules else ():
            self.look_up(sys.modules[home], name, names)
        for name in sorted(names):
            if self.whole and hasattr(self.kind, name):
                self.method(name)
            elif '.' in name and name in sys.modules:  # an import inside the function
                self.attributes(sys.modules[name], names)

    def is_framework(self, module: str) -> bool:
        return module.partition('.')[0] in (*FRAMEWORKS, self.package)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _writes_self(code: CodeType) -> bool:
    steps = list(dis.get_instructions(code))
    return any(
        step.opname == 'STORE_ATTR' and before.argrepr.endswith('self')
        for before, step in zip(steps, steps[1:], strict=False)
    )
