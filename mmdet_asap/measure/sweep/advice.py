"""Chooses a setting by the whole model's time, and says what it gains and costs."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmdet_asap.measure.proposals import Setting
from mmdet_asap.measure.report import show
from mmdet_asap.measure.timing import margin

Rows = Mapping[Setting, Mapping[str, Any]]

_LEAST_NOISE = 0.01  # Two runs of one model differ by this share, however many images they have.
_ENOUGH_IMAGES = 200  # On fifty, chance moves AP by about a point.


class Bounds(NamedTuple):
    max_ap_loss: float
    min_agreement: float  # takes its place without labels


def advise(rows: Rows, model_ms: Sequence[float], bounds: Bounds) -> tuple[Setting, list[str]]:
    """The setting to use, and the reasons.

    The first row is stock at the config's own limit. `model_ms` is each image's whole time with
    exact NMS at that limit.
    """
    stock = next(iter(rows))
    default = Setting('exact', stock.kept)
    ours = [setting for setting in rows if setting.method != 'stock']
    metric = next((key for key in ('ap', 'ar') if key in rows[stock]), 'agreement')
    if metric == 'agreement':
        alike = [setting for setting in ours if setting.kept == stock.kept]
        allowed = [setting for setting in alike if rows[setting][metric] >= bounds.min_agreement]
        bound = f"that keeps {bounds.min_agreement:g}% of stock's proposals"
    else:
        least = rows[stock][metric] - bounds.max_ap_loss
        allowed = [setting for setting in ours if rows[setting].get(metric, -1) >= least]
        bound = f"within {bounds.max_ap_loss:g} of stock's {metric.upper()}"
    allowed.append(default)  # It differs from stock only by ties and rounding.

    ms = {setting: row['model_ms'] for setting, row in rows.items()}
    noise = max(margin(model_ms), _LEAST_NOISE * statistics.fmean(model_ms))
    fastest = min(allowed, key=ms.__getitem__)
    level = [setting for setting in allowed if ms[setting] <= ms[fastest] + noise]
    best = max(level, key=lambda s: (s == default, s.method == 'exact', rows[s].get(metric, 0)))

    lines = [f'The fastest setting {bound} is {_name(fastest)}.']
    measured = f'{show(noise)} ms' if len(model_ms) > 1 else 'unknown from one image'
    if best != fastest:
        lines.append(
            f'Its lead of {show(ms[best] - ms[fastest])} ms is within the whole '
            f"model's noise ({measured}), so the choice is {_name(best)}."
        )
    elif best != default:
        lines.append(
            f"Its lead of {show(ms[default] - ms[best])} ms over the config's limit with exact NMS "
            f"is beyond the whole model's noise ({measured})."
        )
    lines.append(f"The whole model then takes {show(ms[best])} ms, for stock's {show(ms[stock])}.")
    lines.append(_recall(rows[best], rows[stock]))
    if len(model_ms) < _ENOUGH_IMAGES:
        lines.append(
            f'These are too few images ({len(model_ms)}) to show a small loss of accuracy. Before '
            f'you change the limit or the NMS, sweep {_ENOUGH_IMAGES} or more (--max-iter).'
        )
    return best, lines


def _name(setting: Setting) -> str:
    return f'{setting.label}, with {setting.kept:,} kept'


def _recall(ours: Mapping[str, Any], stock: Mapping[str, Any]) -> str:
    if 'recall50' not in stock:
        return (
            'Without labels, the loss of recall is unknown. It gives '
            f"{ours['agreement']:.1f}% of stock's proposals."
        )
    changes = [
        f"{title} is {ours[key]:.1f} for stock's {stock[key]:.1f}, "
        f'a {"gain" if ours[key] > stock[key] else "loss"} of {abs(stock[key] - ours[key]):.1f}'
        for key, title in (('recall50', 'recall at IoU 0.5'), ('ar', 'AR'))
    ]
    return f"The proposals' {'; '.join(changes)}."
