"""Runs whole detectors over the images, and tabulates their times."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mmdet_asap.measure.fps import figures
from mmdet_asap.measure.report import Column, Report, Table, over_images, progress
from mmdet_asap.measure.timed import LAYERS, STAGES, TimedDetector, take_turns, warm_up
from mmdet_asap.measure.timing import finite, margin

_COLUMNS = (
    Column('config', 'Config'),
    Column('gamma', 'Gamma', 2),
    Column('fps', 'FPS'),
    Column('ap', 'mAP', 1),
    Column('ms', 'ms'),
    Column('spread_ms', '+/-'),
    *(Column(key, title) for key, title in STAGES.items()),
    Column('outside_layers', 'Outside %', 1),
)
_LEGEND = (
    'Times are means in ms an image, without loading it. +/- is the 95% margin of the total. '
    "Outside % is the time outside the backbone, the neck and the heads' own layers."
)


class Schedule(NamedTuple):
    rounds: int
    warm_up: int
    log_interval: int


def measure(
    rivals: Sequence[TimedDetector], report: Report, schedule: Schedule, write: Callable[[], Any]
) -> None:
    """`write` puts the finished images' results in the report, however the run ends."""

    def summarize() -> None:
        if rivals[0].times:
            report.environment['images'] = str(len(rivals[0].times))
            write()

    if schedule.warm_up:
        progress('Warming up')
    warm_up(rivals, schedule.warm_up)
    count = min(rival.images for rival in rivals)
    over_images(
        count, lambda i: take_turns(rivals, i, schedule.rounds), summarize, schedule.log_interval
    )


def put_table(
    rivals: Sequence[TimedDetector], report: Report, notes: Sequence[str]
) -> list[dict[str, Any]]:
    """Adds the table of times by stage, and its plots. Returns its rows."""
    rows = [_row(rival) for rival in rivals]
    on_ap = dict.fromkeys(r.truth.note(r.detections) for r in rivals if r.truth)
    report.put(Table('fps', 'Whole detectors', _COLUMNS, rows, [_LEGEND, *on_ap, *notes]))
    report.plot('stages', figures.stage_bars(rows))
    if scored := [row for row in rows if 'ap' in row]:
        report.plot('map', figures.fps_against_map(scored))
    return rows


def _row(rival: TimedDetector) -> dict[str, Any]:
    # An image without detections has no masks, so any image may lack a stage.
    means = {key: rival.mean(key) for key in dict.fromkeys(k for t in rival.times for k in t)}
    row = dict(
        config=rival.name,
        gamma=rival.gamma,
        fps=1000 / means['ms'],
        **(rival.truth.average_precision(rival.detections) if rival.truth else {}),
        **means,
        spread_ms=finite(margin(rival.series('ms'))),
    )
    if not rival.has_untimed_layers:
        row['outside_layers'] = 100 * (1 - rival.mean(*LAYERS) / means['ms'])
    return row
