"""Fast post-processing for MMDetection.

Names load on first use, so that this package imports before torch and mmcv are installed.
"""

import importlib
import logging
import sys
from typing import Any

__version__ = '0.2.0'

_HOMES = {
    'config': 'engine.configs',
    'ASAPNMS': 'models',
    'ASAPRPNHead': 'models',
    'Detector': 'predict.detector',
    'accelerate': 'acceleration',
    'accelerated': 'models',
    'attach_rescorer': 'acceleration',
    'attach_thresholds': 'acceleration',
    'explain': 'acceleration',
    'ASAPHook': 'models.registered',
    'MaxPoolNMS': 'models',
    'merge_results_by_nms': 'hosts.mmdet.tiles',
    'two_scale': 'models.registered',
}
_PACKAGES = 'demo', 'errors', 'export', 'ops', 'rescoring', 'stages'


class _OldModules:
    """Comes last among Python's finders, so it is asked only for modules that do not exist."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name.startswith(f'{__name__}.') and name != f'{__name__}.migrations':
            return importlib.import_module(f'{__name__}.migrations').find_spec(name)
        return None


sys.meta_path.append(_OldModules)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f'{__name__}.{name}')
    if name == '_new_module':  # which pickled models name
        return importlib.import_module(f'{__name__}.hosts.swap').new_module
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
