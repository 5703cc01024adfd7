"""The methods that a proposal config's `nms.type` names."""

from ..hosts.mmdet import methods  # noqa: F401 (it registers them)
from ..stages import ASAPNMS, MaxPoolNMS, ProposalNMS

__all__ = ['ASAPNMS', 'MaxPoolNMS', 'ProposalNMS']
