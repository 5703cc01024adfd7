"""Seeded stand-ins for a network's outputs, which need no model.

Shapes: N anchors or boxes, C classes, A templates a cell, H x W cells on a level.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) * 0.5, boxes[..., 2:] - boxes[..., :2]


def corners(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides * 0.5, centres + sides * 0.5], dim=-1)


def templates(stride: int, scales: Sequence[float]) -> Tensor:
    """(A, 4) anchors on the first cell, as mmdet makes them for the ratios 0.5, 1 and 2."""
    sides = [(s * stride / r**0.5, s * stride * r**0.5) for r in (0.5, 1, 2) for s in scales]
    return corners(torch.zeros(2), torch.tensor(sides))


def grid_anchors(templates: Tensor, stride: int, height: int, width: int) -> Tensor:
    xs, ys = (torch.arange(size, device=templates.device) * stride for size in (width, height))
    xs, ys = xs.repeat(height), ys.view(-1, 1).repeat(1, width).view(-1)
    return (templates[None] + torch.stack([xs, ys, xs, ys], dim=-1)[:, None]).view(-1, 4)


def crowds(count: int) -> tuple[Tensor, Tensor]:
    """(N, 4) boxes, about twelve around each object, and their (N,) scores."""
    generator, objects = torch.Generator().manual_seed(0), count // 12 + 1
    places = torch.rand(objects, 3, generator=generator)
    sides = (1.5 + 4 * places[:, 2:] + 0.4 * torch.randn(objects, 2, generator=generator)).exp()
    boxes = corners(1000 * places[:, :2], sides)
    owners = torch.randint(objects, [count], generator=generator)
    jitter = 0.12 * torch.randn(count, 4, generator=generator) * sides[owners].repeat(1, 2)
    return boxes[owners] + jitter, (torch.randperm(count, generator=generator) + 1) / count


class Scene:
    """Eight objects in an image of a (height, width)."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._generator = shape, torch.Generator().manual_seed(0)
        centres = torch.rand(8, 2, generator=self._generator) * torch.tensor(shape[::-1])
        scales = 32 * 12 ** torch.rand(8, 1, generator=self._generator)
        self.objects = corners(centres, scales * torch.tensor([0.8, 1.2]))

    def rois(self, count: int) -> Tensor:
        """(N, 4) boxes that lie loosely on the objects."""
        centres, sides = centres_and_sides(self.objects[torch.arange(count) % len(self.objects)])
        noise = 0.3 * torch.randn(2, count, 2, generator=self._generator)
        return corners(centres + sides * noise[0], sides * noise[1].exp())

    def maps(self, templates: Tensor, stride: int, classes: int = 1) -> list[Tensor]:
        """A level's (1, A * C, H, W) logits and (1, 4A, H, W) deltas."""
        size = [math.ceil(side / stride) for side in self.shape]
        outputs = self.outputs(grid_anchors(templates, stride, *size), classes)
        return [rows.view(1, *size, -1).permute(0, 3, 1, 2).contiguous() for rows in outputs]

    def outputs(self, anchors: Tensor, classes: int) -> tuple[Tensor, Tensor]:
        """(N, C) logits and (N, 4) deltas: an anchor that fits an object points at it."""
        centres, sides = centres_and_sides(anchors)
        starts = anchors[:, None, :2].maximum(self.objects[:, :2])
        shared = (anchors[:, None, 2:].minimum(self.objects[:, 2:]) - starts).clamp(min=0).prod(2)
        areas = sides.prod(1, keepdim=True) + centres_and_sides(self.objects)[1].prod(1)
        fit, owners = (shared / (areas - shared)).max(1)
        target_centres, target_sides = centres_and_sides(self.objects[owners])
        deltas = torch.cat([(target_centres - centres) / sides, (target_sides / sides).log()], 1)
        noise = torch.randn(len(anchors), 4 + classes, generator=self._generator)
        logits = (noise[:, 4:] - 7).scatter_add_(1, owners[:, None] % classes, 14 * fit[:, None])
        return logits, deltas * (2 * fit).clamp(max=0.9)[:, None] + 0.04 * noise[:, :4]
