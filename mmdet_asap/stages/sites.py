from .levels import divide

__all__ = ['divide']
