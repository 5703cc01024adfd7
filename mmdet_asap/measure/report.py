"""Tables and plots, on the console and in the work folder."""

import json
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mmdet_asap.files import check_output, make_folder, refuse_foreign, replacing

if TYPE_CHECKING:  # `mmdet-asap kernels` imports this module, and needs only torch.
    from matplotlib.figure import Figure

_SAVE_INTERVAL = 300  # seconds
# An underscore between two letters or digits starts no emphasis.
_MARKUP = re.compile(r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])')
SOFTWARE = {'Software': 'mmdet-asap'}  # the metadata of our pictures
_JSON_MARK = r'\A\{\n "complete": \w+,\n "environment": \{.*\n "tables": \{'
_PAGE_MARK = r'\A# benchmark \w+\n\ndevice: [^\n]+, instruction set: '
# Release 0.1's pictures have only matplotlib's name, and its record of 90 dots an inch.
_PLOT_MARK = r'Software\0(mmdet-asap|Matplotlib.{0,80}pHYs\0\0\x0d\xd7)'


class Column(NamedTuple):
    """`key` names the value in JSON. `digits` after the point; None shows three that count."""

    key: str
    title: str
    digits: int | None = None


@dataclass
class Table:
    name: str
    title: str
    columns: Sequence[Column]
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def cells(self) -> list[list[str]]:
        """The heading, then the rows, as text. A column with no value is left out."""
        used = [c for c in self.columns if any(row.get(c.key) is not None for row in self.rows)]
        body = [[show(row.get(c.key), c.digits) for c in used] for row in self.rows]
        return [[column.title for column in used], *body]


def printable(text: str) -> str:
    """`text` with spaces for its line breaks and control codes."""
    return ''.join(letter if letter.isprintable() else ' ' for letter in text)


def escape(text: str) -> str:
    """`text` on one line, so that none of it acts as Markdown or HTML."""
    return _MARKUP.sub(r'\\\g<0>', printable(text))


def show(value: Any, digits: int | None = None) -> str:
    if value is None or isinstance(value, str):
        return value or ''
    if digits is None:
        plain = isinstance(value, int) or value == 0
        digits = 0 if plain else min(max(2 - math.floor(math.log10(abs(value))), 0), 4)
    return f'{value:,.{digits}f}'


class Report:
    """Writes NAME.json, NAME.md and NAME_*.png. A file is always whole, whenever a run ends."""

    def __init__(self, name: str, work_dir: str | Path, plots: Iterable[str] = ()) -> None:
        self.name = name
        self.folder = make_folder(work_dir, '--work-dir')
        self.environment: dict[str, str] = {}
        self.complete = False
        self.tables: dict[str, Table] = {}
        self.advice: list[str] = []  # sentences, then Python for the user's config
        self._plots: dict[str, None] = {}
        self._marks = {f'{name}.json': _JSON_MARK, f'{name}.md': _PAGE_MARK}
        self._marks |= {f'{name}_{plot}.png': _PLOT_MARK for plot in plots}
        for file, mark in self._marks.items():
            refuse_foreign(self.folder / file, mark, 'an output of `mmdet-asap benchmark`')

    def protect(self, inputs: Iterable[str | None]) -> None:
        """Raises InputError if this report could overwrite one of these files."""
        paths = list(inputs)
        for file in self._marks:
            check_output(self.folder / file, paths)

    def put(self, table: Table) -> None:
        """Adds the table, or replaces the one of its name."""
        self.tables[table.name] = table
        self.save()

    def plot(self, name: str, figure: 'Figure') -> None:
        file = f'{self.name}_{name}.png'
        self.write(file, lambda path: figure.savefig(path, dpi=90, metadata=SOFTWARE))
        self._plots[file] = None
        self.save()

    def save(self) -> None:
        tables = {
            name: dict(title=table.title, rows=table.rows, notes=table.notes)
            for name, table in self.tables.items()
        }
        data = dict(complete=self.complete, environment=self.environment, tables=tables)
        text = json.dumps(
            {**data, 'advice': self.advice} if self.advice else data, indent=1, allow_nan=False
        )
        self.write(f'{self.name}.json', lambda path: path.write_text(text, 'utf-8'))
        self.write(f'{self.name}.md', lambda path: path.write_text(self._markdown(), 'utf-8'))

    def write(self, file: str, writer: Callable[[Path], object]) -> None:
        with replacing(self.folder / file) as scratch:
            writer(scratch)

    def print(self) -> None:
        import rich.box
        import rich.console
        import rich.table

        # A narrow console would cut the figures short.
        console = rich.console.Console(width=240, markup=False, highlight=False, emoji=False)
        for table in self.tables.values():
            heading, *rows = table.cells()
            drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
            for title, right in zip(heading, _numeric(table), strict=True):
                drawn.add_column(title, justify='right' if right else 'left')
            for row in rows:
                drawn.add_row(*row)
            print(f'\n{table.title}')
            if rows:
                console.print(drawn)
            for note in table.notes:
                print(printable(note))
        print(f'\n{printable(_summary(self.environment))}')
        print(printable(f'Saved {self.name}.json, {self.name}.md and the plots in {self.folder}'))
        if self.advice:
            print('', *self.advice, sep='\n')

    def _markdown(self) -> str:
        lines = [f'# benchmark {self.name}', '', escape(_summary(self.environment)), '']
        if not self.complete:
            lines += ['This run did not reach its end. The tables hold what it finished.', '']
        for table in self.tables.values():
            lines += [f'## {escape(table.title)}', '']
            heading, *rows = [[escape(cell) for cell in row] for row in table.cells()]
            if rows:
                rule = ['---:' if right else '---' for right in _numeric(table)]
                lines += [*(f'| {" | ".join(row)} |' for row in (heading, rule, *rows)), '']
            for note in table.notes:
                lines += [escape(note), '']
        if self.advice:
            lines += [*map(escape, self.advice[:-1]), '', '```python', self.advice[-1], '```', '']
        return '\n'.join([*lines, *(f'![]({file})\n' for file in self._plots)])


def _summary(environment: Mapping[str, str]) -> str:
    return ', '.join(f'{key}: {value}' for key, value in environment.items())


def _numeric(table: Table) -> list[bool]:
    columns = zip(*table.cells(), strict=True)
    return [all(re.fullmatch(r'[-\d,.]*', cell) for cell in column[1:]) for column in columns]


def is_plot(path: Path) -> bool:
    """Whether a picture is one that an earlier report beside it shows."""
    page = path.with_name(f'{path.name.partition("_")[0]}.md')
    return page.is_file() and f'![]({printable(path.name)})'.encode() in page.read_bytes()


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def over_images(
    count: int, step: Callable[[int], None], summarize: Callable[[], None], log_interval: int
) -> None:
    """Runs `step` on each image, and `summarize` at the end, however that comes.

    It also summarizes now and then, for a run that is killed outright.
    """
    start = time.monotonic()
    due, logged = start + _SAVE_INTERVAL, -math.inf
    try:
        for index in range(count):
            step(index)
            now, done = time.monotonic(), index + 1
            if done % log_interval == 0 or done == count or now > logged + 15:
                left = (now - start) / done * (count - done)
                progress(f'Image {done} of {count}, {left:.0f} s left')
                logged = now
            if now > due and done < count:
                summarize()
                due = time.monotonic() + max(_SAVE_INTERVAL, 20 * (time.monotonic() - now))
    finally:
        summarize()
