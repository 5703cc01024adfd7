"""The heads' outputs on real images. They are kept, so that the networks run only once."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder, replacing
from mmdet_asap.measure.detectors import Detector
from mmdet_asap.measure.heads import BOX_INPUTS, find_heads
from mmdet_asap.measure.intercept import intercept
from mmdet_asap.measure.report import Report, progress

_META = ('img_shape', 'ori_shape', 'scale_factor')
# All recordings stay in memory, where the timed calls read them.
_MAX_BYTES = os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') // 2


@dataclass
class Recording:
    """An image is a dict: its 'meta', and the inputs of the 'rpn', 'dense' and 'box' stages."""

    detector: Detector  # stock
    images: list[dict[str, Any]]
    accelerated: Any = None  # the same model, with our stages and the config's own NMS


def record(detector: Detector, report: Report, device: torch.device) -> list[dict[str, Any]]:
    """A recording's images. Only those without a whole, current file run the model."""
    folder = make_folder(report.folder / 'recordings', '--work-dir')
    model, images = _fingerprint(detector, device), []
    for index in range(detector.images):
        batch, digest = detector.batch(index), model.copy()
        (pixels,), (sample,) = batch['inputs'], batch['data_samples']
        given = getattr(sample.get('proposals'), 'bboxes', torch.empty(0))  # Fast R-CNN's
        digest.update(
            repr([pixels.shape, [sample.get(key) for key in _META], given.tolist()]).encode()
        )
        digest.update(pixels.numpy().tobytes())
        file = folder / f'{digest.hexdigest()[:20]}.pt'
        try:
            image = read_checkpoint(file, device)
        except InputError:  # It is missing or damaged.
            progress(f'Recording {detector.name}, image {index + 1} of {detector.images}')
            image = _listen(detector, index)
            with replacing(file) as scratch, scratch.open('wb') as stream:
                torch.save(image, stream)
        if (most := _MAX_BYTES // file.stat().st_size) < detector.images:
            raise InputError(
                f'Recordings of {detector.images:,} images for {detector.name} would fill over '
                f'half of the memory. Give --max-iter {most} or less.'
            )
        images.append(image)
    return images


def _fingerprint(detector: Detector, device: torch.device) -> Any:
    """A hash of all that the outputs depend on, but for the image: config, weights and code."""
    cfg = detector.cfg
    cause = cfg.model, cfg.get('data_preprocessor'), device.type, torch.__version__
    digest = hashlib.sha256(repr(cause).encode())
    for weight in detector.model.state_dict().values():
        if isinstance(weight, torch.Tensor):
            digest.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    kinds = {kind for module in detector.model.modules() for kind in type(module).__mro__}
    for name in sorted({kind.__module__ for kind in kinds}):
        with suppress(AttributeError, KeyError, OSError, TypeError):  # It has no source file.
            digest.update(Path(sys.modules[name].__file__).read_bytes())  # type: ignore[arg-type]
    return digest


def _listen(detector: Detector, index: int) -> dict[str, Any]:
    image: dict[str, Any] = {}

    def keep(stage: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        image[stage] = {k: kwargs[k] for k in BOX_INPUTS if k in kwargs} if not args else args
        return method(*args, **kwargs)

    heads = find_heads(detector.model)
    with ExitStack() as stack:
        for stage in ('rpn', 'dense', 'box'):
            wrapper = partial(keep, stage)
            stack.enter_context(intercept(getattr(heads, stage), 'predict_by_feat', wrapper))
        (sample,) = detector.model.test_step(detector.batch(index))
    # Plain numbers, which torch reads back safely.
    image['meta'] = {k: tuple(torch.tensor(sample.get(k)).tolist()) for k in _META if k in sample}
    return image
