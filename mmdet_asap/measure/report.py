"""Tables and plots, on the console and in the work folder."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mmdet_asap.files import check_output, make_folder, refuse_foreign, replacing

if TYPE_CHECKING:  # `mmdet-asap kernels` imports this module, and needs only torch.
    from matplotlib.figure import Figure

# An underscore between two letters or digits starts no emphasis.
_MARKUP = re.compile(r'[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])')
SOFTWARE = {'Software': 'mmdet-asap'}  # the metadata of our pictures
_JSON_MARK = r'\A\{\n "complete": \w+,\n "environment": \{.*\n "tables": \{'
_PAGE_MARK = r'\A# benchmark \w+\n\ndevice: [^\n]+, instruction set: '
# Release 0.1's pictures have only matplotlib's name, and its record of 90 dots an inch.
_PLOT_MARK = r'Software\0(mmdet-asap|Matplotlib.{0,80}pHYs\0\0\x0d\xd7)'


Row = dict[str, Any]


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
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def lines(self, for_page: bool = False) -> list[str]:
        """The rows as padded Markdown, escaped only for a page. An empty column is left out."""
        columns = []
        for key, title, digits in self.columns:
            values = [row.get(key) for row in self.rows]
            cells = [(escape if for_page else printable)(show(v, digits)) for v in (title, *values)]
            if any(cells[1:]):
                width, is_text = max(map(len, cells)), any(isinstance(v, str) for v in values)
                cells = [cell.ljust(width) if is_text else cell.rjust(width) for cell in cells]
                columns.append([cells[0], '-' * (width - 1) + '-:'[not is_text], *cells[1:]])
        return [f'| {" | ".join(line)} |' for line in zip(*columns, strict=True)]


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
            refuse_foreign(self.folder / file, mark, 'an output of this command')

    def protect(self, inputs: Iterable[str | None]) -> None:
        """Raises InputError if this report could overwrite one of these files."""
        paths = list(inputs)
        for file in self._marks:
            check_output(self.folder / file, paths)

    def put(self, table: Table) -> None:
        """Adds the table, or replaces the one of its name."""
        for row in table.rows:  # JSON has no infinity, which is the margin of a single image.
            row.update({key: None for key, value in row.items() if value == math.inf})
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
        for table in self.tables.values():
            print('', table.title, *table.lines(), *map(printable, table.notes), sep='\n')
        print(f'\n{printable(self._summary())}')
        print(printable(f'Saved {self.name}.json, {self.name}.md and the plots in {self.folder}'))
        if self.advice:
            print('', *map(printable, self.advice[:-1]), self.advice[-1], sep='\n')

    def _markdown(self) -> str:
        blocks = [f'# benchmark {self.name}', escape(self._summary())]
        if not self.complete:
            blocks.append('This run did not reach its end. The tables hold what it finished.')
        for table in self.tables.values():
            blocks += [f'## {escape(table.title)}', '\n'.join(table.lines(for_page=True))]
            blocks += map(escape, table.notes)
        if self.advice:
            blocks += [*map(escape, self.advice[:-1]), f'```python\n{self.advice[-1]}\n```']
        return (
            '\n\n'.join([*filter(None, blocks), *(f'![]({file})' for file in self._plots)]) + '\n'
        )

    def _summary(self) -> str:
        return ', '.join(f'{key}: {value}' for key, value in self.environment.items())


def is_plot(path: Path) -> bool:
    """Whether a picture is one that an earlier report beside it shows."""
    page = path.with_name(f'{path.name.partition("_")[0]}.md')
    return page.is_file() and f'![]({printable(path.name)})'.encode() in page.read_bytes()


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
