"""The heads' outputs on real images. They are kept, so that the networks run only once."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.errors import InputError
from mmdet_asap.files import replacing
from mmdet_asap.measure.detectors import ConfigSubject
from mmdet_asap.measure.heads import BOX_INPUTS, Heads, find_heads
from mmdet_asap.measure.report import progress
from mmdet_asap.measure.subjects import intercept

_META = ('img_shape', 'ori_shape', 'scale_factor')
# All recordings stay in memory, where the timed calls read them.
_MAX_BYTES = os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') // 2


@dataclass
class Recording:
    """An image is a dict: its 'meta', and the inputs of the 'rpn', 'dense' and 'box' stages."""

    subject: ConfigSubject  # stock
    stock: Heads
    ours: Heads  # with the config's own NMS
    images: list[dict[str, Any]] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)


def record(subject: ConfigSubject, accelerated: Any, folder: Path) -> Recording:
    """Only the images without a whole, current file in `folder` run the model."""
    recording = Recording(subject, find_heads(subject.model), find_heads(accelerated))
    model = _fingerprint(subject)
    for index in range(subject.images):
        batch, digest = subject.batch(index), model.copy()
        (pixels,), (sample,) = batch['inputs'], batch['data_samples']
        given = getattr(sample.get('proposals'), 'bboxes', torch.empty(0))  # Fast R-CNN's
        digest.update(repr([pixels.shape, *map(sample.get, _META), given.tolist()]).encode())
        digest.update(pixels.numpy().tobytes())
        file = folder / f'{digest.hexdigest()[:20]}.pt'
        try:
            image = read_checkpoint(file, subject.device)
        except InputError:  # It is missing or damaged.
            progress(f'Recording {subject.name}, image {index + 1} of {subject.images}')
            image = _listen(subject.model, batch)
            with replacing(file) as scratch, scratch.open('wb') as stream:
                torch.save(image, stream)
        if (most := _MAX_BYTES // file.stat().st_size) < subject.images:
            raise InputError(
                f'Recordings of {subject.images:,} images for {subject.name} would fill over '
                f'half of the memory. Give --max-iter {most} or less.'
            )
        recording.images.append(image)
        recording.files.append(file)
    return recording


def remove_stale(folder: Path, recordings: Iterable[Recording]) -> None:
    """Deletes the folder's other recordings, which are of other weights, code or images."""
    current = {file for recording in recordings for file in recording.files}
    for file in set(folder.glob('[0-9a-f]' * 20 + '.pt')) - current:
        file.unlink(missing_ok=True)


def _fingerprint(subject: ConfigSubject) -> Any:
    """A hash of all that the outputs depend on, but for the image: config, weights and code."""
    cause = subject.cfg.model, subject.cfg.get('data_preprocessor'), subject.device.type
    digest = hashlib.sha256(repr((*cause, torch.__version__)).encode())
    for weight in subject.model.state_dict().values():
        if isinstance(weight, torch.Tensor):
            digest.update(weight.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    kinds = {kind for module in subject.model.modules() for kind in type(module).__mro__}
    for name in sorted({kind.__module__ for kind in kinds}):
        with suppress(AttributeError, KeyError, OSError, TypeError):  # It has no source file.
            digest.update(Path(sys.modules[name].__file__).read_bytes())  # type: ignore[arg-type]
    return digest


def _listen(model: Any, batch: dict[str, Any]) -> dict[str, Any]:
    image: dict[str, Any] = {}

    def keep(stage: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        image[stage] = args or {key: kwargs[key] for key in BOX_INPUTS if key in kwargs}
        return method(*args, **kwargs)

    with ExitStack() as stack:
        for stage in ('rpn', 'dense', 'box'):
            head = getattr(find_heads(model), stage)
            stack.enter_context(intercept(head, 'predict_by_feat', partial(keep, stage)))
        (sample,) = model.test_step(batch)
    # Plain numbers, which torch reads back safely.
    image['meta'] = {k: tuple(torch.tensor(sample.get(k)).tolist()) for k in _META if k in sample}
    return image
