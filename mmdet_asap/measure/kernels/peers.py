"""The other libraries' NMS that can run on a device."""

from collections.abc import Callable

import torch
from torch import Tensor

# From boxes, scores, labels and an IoU threshold to the indices kept, best first.
Peer = Callable[[Tensor, Tensor, Tensor, float], Tensor]


def at_hand(device: torch.device) -> dict[str, Peer]:
    found: dict[str, Peer] = {}
    box, score = torch.ones(1, 4, device=device), torch.ones(1, device=device)
    for name, peer in dict(mmcv=_mmcv, torchvision=_torchvision).items():
        try:
            peer(box, score, score.long(), 0.5)
        except (ImportError, OSError, RuntimeError):  # missing, or built without this device
            continue
        found[name] = peer
    return found


def _mmcv(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    import mmcv.ops

    return mmcv.ops.batched_nms(boxes, scores, labels, dict(type='nms', iou_threshold=iou))[1]


def _torchvision(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    import torchvision.ops

    return torchvision.ops.batched_nms(boxes, scores, labels, iou)
