"""Fast post-processing for MMDetection.

Names load on first use, so that this package imports before torch and mmcv are installed.
"""

import importlib
import logging
from typing import Any

__version__ = '0.2.0'

_HOMES = {
    'config': 'shipped',
    'ASAPNMS': 'models',
    'ASAPRPNHead': 'models',
    'accelerate': 'acceleration',
    'accelerated': 'models',
    'ASAPHook': 'engine.hooks',
    'MaxPoolNMS': 'models',
    'merge_results_by_nms': 'hosts.mmdet.tiles',
    'two_scale': 'models.two_scale',
}
_PACKAGES = 'demo', 'errors', 'export', 'ops', 'rescoring', 'stages'


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f'{__name__}.{name}')
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    try:
        return getattr(importlib.import_module(f'{__name__}.{_HOMES[name]}'), name)
    except ImportError as error:
        # mmengine swallows this error when it resolves type='mmdet_asap.X'.
        logging.getLogger(__name__).error(
            'mmdet_asap.%s cannot be imported: %s. Run `mmdet-asap setup`.', name, error
        )
        raise


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES, *_PACKAGES])
