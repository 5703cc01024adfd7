"""The NMS methods for an RPN's proposals: exact, ASAP-NMS and MaxpoolNMS."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from ..ops import NeighborTable, neighbor_table
from ..ops.arguments import check_fraction, check_positive
from ..ops.maxpool import maxpool, maxpool_windows


class ProposalNMS:
    """Exact greedy NMS on each level, and the base of other methods.

    A method is asked once for each level's `table` and `prefilter`.
    """

    def __init__(self, iou_threshold: float = 0.7) -> None:
        self.iou_threshold = check_fraction('iou_threshold', iou_threshold)

    def table(self, base_anchors: Tensor, stride: Sequence[float]) -> NeighborTable:
        """Returns the table of which of a level's anchors may suppress each other."""
        return neighbor_table(base_anchors, stride, 0)

    def prefilter(
        self, base_anchors: Tensor, stride: Sequence[float]
    ) -> Callable[[Tensor], Tensor] | None:
        """A function of a level's (B, A, H, W) logits that returns NaN for the anchors it drops."""
        return None


class ASAPNMS(ProposalNMS):
    """A kept proposal suppresses another only if their anchors have IoU >= gamma.

    Args:
        iou_threshold: a kept neighbour suppresses above this IoU.
        gamma: 0 gives exact greedy NMS.
        strided_above: a template whose root area exceeds this many strides keeps every second
            row and column.
    """

    def __init__(
        self, iou_threshold: float = 0.7, gamma: float = 0.3, strided_above: float | None = None
    ) -> None:
        super().__init__(iou_threshold)
        self.gamma = check_fraction('gamma', gamma)
        if strided_above is not None:
            check_positive('strided_above', strided_above)
        self.strided_above = strided_above

    def table(self, base_anchors: Tensor, stride: Sequence[float]) -> NeighborTable:
        return neighbor_table(base_anchors, stride, self.gamma, self.strided_above)


class MaxPoolNMS(ProposalNMS):
    """The best anchor of each window survives (Cai et al., CVPR 2019).

    Args:
        alpha: a window's size as a share of its template's.
        multi_scale: also pool each template with the next larger one of its ratio.
        iou_threshold: no effect. It is accepted because every stock config hands one down.
    """

    def __init__(
        self, alpha: float = 0.3, multi_scale: bool = False, iou_threshold: float | None = None
    ) -> None:
        super().__init__(iou_threshold=1)
        self.alpha = check_positive('alpha', alpha)
        self.multi_scale = multi_scale

    def prefilter(
        self, base_anchors: Tensor, stride: Sequence[float]
    ) -> Callable[[Tensor], Tensor]:
        windows = maxpool_windows(base_anchors, stride, self.alpha, self.multi_scale)
        return partial(maxpool, windows=windows)
