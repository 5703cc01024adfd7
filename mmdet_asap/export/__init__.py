"""A whole detector in one file. Writing one needs MMDetection, and `load` does not."""

from .detector import Found, load

__all__ = ['Found', 'load']
