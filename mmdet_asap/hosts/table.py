"""The one loop over a model's parts: it chooses what replaces each, and gives a row for each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from ..errors import Unsupported
from ..ops.runtime import build
from .stage import StageMixin
from .swap import stock_class, swap


class Row(NamedTuple):
    """What we do for one part of a model."""

    path: str  # in the model
    kind: str  # the name of its stock class
    stage: str  # its job, such as 'proposals' or 'layers'
    ours: str  # how much of that job our code does. It is empty if the part is left stock.
    reason: str  # why not more, and what a user can do about it
    is_applied: bool  # False: `accelerate` would do this, but has not been called

    @property
    def name(self) -> str:
        return f'{self.path} ({self.kind})' if self.path else self.kind


class Choice(NamedTuple):
    """One way to accelerate a part."""

    # Returns `ours` and `reason` for its row, or raises Unsupported. It changes nothing.
    check: Callable[[], tuple[str, str]]
    apply: Callable[[], None]
    is_applied: bool = False


class Part(NamedTuple):
    path: str
    module: Any
    stage: str  # A part without one, such as a guard, gets no row.
    choices: Sequence[Choice]  # best first
    reason: str = ''  # for a part without choices
    verify: Callable[[Row], None] | None = None  # raises InputError if the outcome cannot run
    is_for_network: bool = False  # it is replaced only if `network` is set


def choose(parts: Iterable[Part], verify: bool = True) -> list[tuple[Row, Choice | None]]:
    """Gives each part the first of its choices that it can take. This changes nothing."""
    outcomes = []
    for part in parts:
        ours, reason, chosen = '', part.reason, None
        for choice in part.choices:
            try:
                ours, limit = choice.check()
            except Unsupported as error:
                reason = str(error)
            else:
                reason, chosen = reason or limit, choice
                break
        kind, is_applied = stock_class(part.module).__name__, bool(chosen and chosen.is_applied)
        row = Row(part.path, kind, part.stage, ours, reason, is_applied)
        if verify and part.verify:
            part.verify(row)
        outcomes.append((row, chosen))
    return outcomes


def replace(parts: Iterable[Part], builds: bool = True) -> list[Row]:
    """Applies each part's choice. An error leaves all parts as they were."""
    outcomes = choose(parts)
    if builds and any(choice for _, choice in outcomes):
        build.load()  # a failure should come now, and not at the first image
    for _, choice in outcomes:
        if choice:
            choice.apply()
    return [row._replace(is_applied=bool(choice)) for row, choice in outcomes if row.stage]


def swapping(modules: Sequence[Any], mixin: type, ours: str = '', check: Any = None) -> Choice:
    """Returns the choice to give these modules a mixin, if `check(module)` passes for each."""

    def check_each() -> tuple[str, str]:
        for module in modules if check else ():
            check(module)
        return ours, ''

    def apply() -> None:
        for module in modules:
            swap(module, mixin)

    return Choice(check_each, apply, all(isinstance(module, mixin) for module in modules))


def already_applied(ours: str) -> Choice:
    """Returns the choice of a part that only a call of its own changes, such as a rescorer's."""
    return Choice(lambda: (ours, ''), lambda: None, True)


def without_row(module: Any, mixin: type, is_for_network: bool = False) -> Part:
    return Part('', module, '', [swapping([module], mixin)], is_for_network=is_for_network)


def stage_part(path: str, module: Any, mixin: type[StageMixin], cfg: Any = None) -> Part:
    check = partial(mixin.check_module, cfg=cfg)
    return Part(path, module, mixin.stage, [swapping([module], mixin, mixin.stage, check)])


def entry_of(module: Any, table: Mapping[type, Any]) -> Any:
    """Returns the table's value for the module's nearest class, or None."""
    return next((table[base] for base in type(module).__mro__ if base in table), None)


def table_parts(model: nn.Module, table: Mapping[type, type[StageMixin] | str]) -> Iterator[Part]:
    """Yields the modules that a table has a mixin for, or a reason to leave."""
    for path, module in model.named_modules():
        entry = entry_of(module, table)
        if isinstance(entry, str):
            yield Part(path, module, 'detections', [], entry)
        elif entry:
            yield stage_part(path, module, entry)


def joined(path: str, name: str) -> str:
    return f'{path}.{name}' if path and name else path or name
