from .build import FAKES as OPS
from .self_check import cuda_ops

__all__ = ['OPS', 'cuda_ops']
