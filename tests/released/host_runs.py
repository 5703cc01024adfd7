"""Runs a Detectron2 or torchvision model: for the release when it was stored, and for the tests."""

import numpy as np
import torch

from .recorded import as_rows, noise


@torch.no_grad()
def detections(model, jitter=0.0):
    random = np.random.RandomState(0)
    images = [noise(random, 3, *size, jitter=jitter) for size in [(64, 96), (80, 64)]]
    if hasattr(model, 'transform'):
        fields = 'boxes', 'scores', 'labels', 'masks'
        return [as_rows(*map(found.get, fields)) for found in model([x / 4 + 0.5 for x in images])]
    inputs = [dict(image=x, height=x.shape[1] + 10, width=x.shape[2] - 6) for x in images]
    results = [result['instances'].get_fields() for result in model(inputs)]
    return [
        as_rows(own['pred_boxes'].tensor, own['scores'], own['pred_classes'], own.get('pred_masks'))
        for own in results
    ]
