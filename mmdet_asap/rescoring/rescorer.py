"""A trained rescorer, and its file."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmdet_asap.coco.arrays import Annotations, Detections
from mmdet_asap.coco.entries import Id
from mmdet_asap.coco.overlaps import run_starts
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, replacing, verify_checksums
from mmdet_asap.rescoring.base import RescoringNetwork, build_network
from mmdet_asap.rescoring.batches import Batch, gather

FORMAT_VERSION = 1
_DETECTIONS_PER_BATCH = 4096
_HINT = 'Give the rescorer.pth that `mmdet-asap rescore train` wrote.'


@dataclass
class Rescorer:
    network: RescoringNetwork
    settings: dict[str, Any]  # what build_network takes
    categories: dict[Id, str]
    detected: list[Id]  # the categories that the detector reported in training
    validation: dict[str, float]  # AP 'before' and 'after', and the 'epoch' chosen
    keep_scores: bool  # validation showed no gain

    def content(self) -> dict[str, Any]:
        """Returns what its file holds."""
        detected = set(self.detected)
        return {
            'format_version': FORMAT_VERSION,
            'settings': self.settings,
            'state_dict': {key: value.cpu() for key, value in self.network.state_dict().items()},
            'categories': [
                {'id': key, 'name': name, 'detected': key in detected}
                for key, name in self.categories.items()
            ],
            'validation': self.validation,
            'keep_scores': self.keep_scores,
        }

    def save(self, path: StrPath) -> None:
        with replacing(path) as scratch, open(scratch, 'wb') as stream:
            torch.save(self.content(), stream)

    @classmethod
    def load(cls, path: StrPath) -> 'Rescorer':
        return cls.from_content(_read(path), path)

    @classmethod
    def from_content(cls, content: dict[str, Any], path: StrPath) -> 'Rescorer':
        try:
            # Drawing first weights must not move the seed of a detector that is being trained.
            with torch.random.fork_rng(devices=[]):
                network = build_network(content['settings'])
            network.load_state_dict(content['state_dict'])
            rescorer = cls(
                network=network.eval(),
                settings=content['settings'],
                categories={entry['id']: str(entry['name']) for entry in content['categories']},
                detected=[entry['id'] for entry in content['categories'] if entry['detected']],
                validation=content['validation'],
                keep_scores=bool(content['keep_scores']),
            )
        except InputError as error:
            raise InputError(f'{path}: {error}') from None
        except (LookupError, TypeError, ValueError, RuntimeError):
            raise InputError(f'{path} lacks parts of a rescorer. {_HINT}') from None
        if len(rescorer.categories) != rescorer.settings.get('num_classes'):
            raise InputError(f'{path} has other categories than its weights. {_HINT}')
        # Training that diverged shows no gain, so those weights are never used.
        if not (rescorer.keep_scores or all(w.isfinite().all() for w in network.parameters())):
            raise InputError(f'{path} has weights that are not finite. {_HINT}')
        return rescorer

    def score_batch(self, batch: Batch) -> np.ndarray:
        with torch.inference_mode(), torch.autocast('cpu', enabled=False):
            return self.network(batch).numpy()

    def score(self, detections: Detections, truth: Annotations) -> np.ndarray:
        """The (D,) new scores. Of `truth` only the images' sizes are read."""
        scores = detections.scores.copy()
        if self.keep_scores:
            return scores
        occupied = np.flatnonzero(np.diff(detections.starts))
        batch_numbers = detections.starts[occupied] // _DETECTIONS_PER_BATCH
        for images in np.split(occupied, run_starts(batch_numbers))[1:]:
            batch, rows = gather(detections, truth, images)
            scores[rows] = self.score_batch(batch)
        return scores


def _read(path: StrPath) -> dict[str, Any]:
    try:
        stream = open(os.path.expanduser(path), 'rb')
    except (OSError, TypeError) as error:
        cause = getattr(error, 'strerror', 'it is no path')
        raise InputError(f'Cannot read {path}: {cause}. {_HINT}') from None
    with stream:
        try:
            verify_checksums(stream.name)
            content = torch.load(stream, map_location='cpu', weights_only=True)
            version = content['format_version'] if isinstance(content, dict) else None
        except Exception:  # A damaged pickle can raise anything.
            version = None
    if not isinstance(version, int):
        raise InputError(f'{path} is not a rescorer, or is damaged. {_HINT}')
    if version != FORMAT_VERSION:
        raise InputError(
            f'{path} has format version {version}, and this release reads {FORMAT_VERSION}. '
            'Upgrade mmdet_asap.'
        )
    return content
