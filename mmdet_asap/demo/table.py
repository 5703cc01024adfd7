"""Print the demo's times."""

from collections.abc import Iterator, Mapping
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from mmdet_asap.analysis.fps.compare import STOCK
from mmdet_asap.analysis.timed import STAGES, TimedDetector
from mmdet_asap.demo.compare import Comparison

_TIMES = {
    **{key: STAGES[key] for key in ('proposals_ms', 'pooling_ms', 'final_nms_ms')},
    'ms': 'Whole model',
}


def print_table(comparisons: Mapping[str, Comparison]) -> None:
    table = Table('', box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in ('mAP', *_TIMES.values()):
        table.add_column(heading, justify='right')
    for name, (runs, _) in comparisons.items():
        table.add_row(name, style='bold')
        for step, run in runs.items():
            assert run.truth
            ap = run.truth.average_precision(run.detections)['ap']
            table.add_row(f' {step.name}', f'{ap:.1f}', *_times(run, runs[STOCK]))
    Console().print(table)


def _times(run: TimedDetector, stock: TimedDetector) -> Iterator[str]:
    for key in _TIMES:
        ms, before = median(run.series(key)), median(stock.series(key))
        gain = f'{before / ms:.1f}x' if ms and run is not stock else ''
        yield f'{ms:.{1 if key == "ms" else 2}f} {gain:>5}' if ms else ''
