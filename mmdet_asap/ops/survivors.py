from .padding import trim

__all__ = ['trim']
