"""The types that configs name. Importing this package registers them with MMDetection."""

from ..acceleration import accelerate
from ..stages import ASAPNMS, MaxPoolNMS, ProposalNMS
from .registered import ASAPRPNHead, accelerated, two_scale

__all__ = [
    'ASAPNMS',
    'ASAPRPNHead',
    'MaxPoolNMS',
    'ProposalNMS',
    'accelerate',
    'accelerated',
    'two_scale',
]

ASAPRPNHead.__module__ = accelerated.__module__ = __name__  # for pickles
