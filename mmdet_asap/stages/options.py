"""What the settings of the dense and the box stage share, as their ops take it."""

from typing import Any

from ..ops.detections import Options
from .coders import DeltaCoder


def options_of(settings: Any, activation: str, coder: Any, sizes: Any, scales: Any) -> Options:
    limit = 1 if settings.limit == 0 else settings.limit or -1  # the caller drops that one row
    coding = (coder.means, coder.stds, coder.log_ratio_range) if type(coder) is DeltaCoder else ()
    return Options(
        sizes,
        scales,
        getattr(coder, 'clip', False),
        activation,
        settings.background_first,
        settings.score_threshold,
        settings.min_size,
        settings.class_agnostic,
        settings.nms.limited_to(limit),
        *coding,
    )
