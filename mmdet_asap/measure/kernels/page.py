"""The report: one small Markdown page, fit to be sent to strangers."""

import os
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

import mmdet_asap
from mmdet_asap.files import cache_folder, replacing
from mmdet_asap.measure.report import escape
from mmdet_asap.ops.runtime import nvcc

Row = dict[str, str]


@dataclass
class Page:
    path: Path
    outcome: str = ''
    machine: Row = field(default_factory=dict)
    tables: dict[str, list[Row]] = field(default_factory=dict)  # by the sentence above each
    notes: list[str] = field(default_factory=list)

    def save(self, outcome: str) -> None:
        self.outcome = outcome
        with replacing(self.path) as scratch:
            scratch.write_text(self.text(), 'utf-8')

    def text(self) -> str:
        facts = (f'- {_public(f"{name}: {value}")}' for name, value in self.machine.items())
        blocks = ['# mmdet-asap kernels', _public(self.outcome), '\n'.join(facts)]
        for sentence, rows in self.tables.items():
            blocks += [sentence, _table(rows)] if rows else []
        return '\n\n'.join([*blocks, *map(_public, dict.fromkeys(self.notes))]) + '\n'


def _table(rows: list[Row]) -> str:
    """Padded, so that it also reads well on a terminal."""
    titles = list(dict.fromkeys(title for row in rows for title in row))
    cells = [titles, *([row.get(title, '') for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ['-' * width for width in widths])
    return '\n'.join(f'| {" | ".join(map(str.ljust, line, widths))} |' for line in cells)


def _public(text: str) -> str:
    """Each path loses its folders, which is where a message has a user's name."""
    # These may have spaces, or end in a name, so they go first and whole.
    folders = [
        *(os.environ.get(name) for name in ('CUDA_HOME', 'CUDA_PATH', 'CXX')),
        *(Path(module.__path__[0]).parent for module in (mmdet_asap, torch)),
        *os.get_exec_path(),
        nvcc.find(),
        os.path.expanduser('~'),
        os.getcwd(),
        sys.prefix,
        tempfile.gettempdir(),
        cache_folder(),
    ]
    known = {str(folder).rstrip('/') for folder in folders if folder}
    for folder in sorted((path for path in known if '/' in path), key=len, reverse=True):
        text = text.replace(folder, '/...')
    return escape(re.sub(r'[^\s(]*/(?=[^\s/])', '', text))
