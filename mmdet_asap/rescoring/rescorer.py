"""A trained rescorer, and its file."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS

from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, replacing
from mmdet_asap.rescoring.base import RescoringNetwork
from mmdet_asap.rescoring.batches import Batch, gather
from mmdet_asap.rescoring.coco import Annotations, Detections, Id

FORMAT_VERSION = 1
_DETECTIONS_PER_BATCH = 4096


def build_network(settings: dict[str, Any]) -> RescoringNetwork:
    arguments = dict(settings)
    name = arguments.pop('type', None)
    # Looked up here, because MODELS.build would call whatever a file names.
    kind = MODELS.module_dict.get(name)
    if not (isinstance(kind, type) and issubclass(kind, RescoringNetwork)):
        raise InputError(
            f'model.type is {name!r}, which is no rescorer. '
            "Choose 'PairwiseRescorer' or 'ContextualRescorer'."
        )
    try:
        return kind(**arguments)
    except TypeError as error:
        raise InputError(f'{error}. Correct the settings under "model".') from None


@dataclass
class Rescorer:
    network: RescoringNetwork
    settings: dict[str, Any]  # what build_network takes
    categories: dict[Id, str]
    detected: list[Id]  # the categories that the detector reported in training
    validation: dict[str, float]  # AP 'before' and 'after', and the 'epoch' chosen
    keep_scores: bool  # validation showed no gain

    def save(self, path: StrPath) -> None:
        content = {
            'format_version': FORMAT_VERSION,
            'settings': self.settings,
            'state_dict': {key: value.cpu() for key, value in self.network.state_dict().items()},
            'categories': [
                {'id': key, 'name': name, 'detected': key in self.detected}
                for key, name in self.categories.items()
            ],
            'validation': self.validation,
            'keep_scores': self.keep_scores,
        }
        with replacing(path) as scratch, open(scratch, 'wb') as stream:
            torch.save(content, stream)

    @classmethod
    def load(cls, path: StrPath) -> 'Rescorer':
        cure = 'Give the rescorer.pth that `mmdet-asap rescore train` wrote.'
        try:
            content = torch.load(os.path.expanduser(path), map_location='cpu', weights_only=True)
            version = content.get('format_version')
        except OSError as error:
            raise InputError(f'Cannot read {path}: {error.strerror}. {cure}') from None
        except Exception:  # A damaged pickle can raise anything.
            version = None
        if version is None:
            raise InputError(f'{path} is not a rescorer, or is damaged. {cure}')
        if version != FORMAT_VERSION:
            raise InputError(
                f'{path} has format version {version!r}, and this release reads '
                f'{FORMAT_VERSION}. Upgrade mmdet_asap.'
            )
        try:
            # Drawing first weights must not move the seed of a detector that is being trained.
            with torch.random.fork_rng(devices=[]):
                network = build_network(content['settings'])
            network.load_state_dict(content['state_dict'])
            return cls(
                network=network.eval(),
                settings=content['settings'],
                categories={entry['id']: entry['name'] for entry in content['categories']},
                detected=[entry['id'] for entry in content['categories'] if entry['detected']],
                validation=content['validation'],
                keep_scores=content['keep_scores'],
            )
        except (KeyError, TypeError, RuntimeError):
            raise InputError(f'{path} lacks parts of a rescorer. {cure}') from None

    def score_batch(self, batch: Batch) -> np.ndarray:
        with torch.inference_mode(), torch.autocast('cpu', enabled=False):
            return self.network(batch).numpy()

    def score(self, detections: Detections, truth: Annotations) -> np.ndarray:
        """The (D,) new scores. Of `truth` only the images' sizes are read."""
        scores = detections.scores.copy()
        if self.keep_scores:
            return scores
        batch_numbers = detections.starts[:-1] // _DETECTIONS_PER_BATCH
        bounds = np.flatnonzero(np.diff(batch_numbers)) + 1
        for images in np.split(np.arange(len(batch_numbers)), bounds):
            batch, rows = gather(detections, truth, images)
            scores[rows] = self.score_batch(batch)
        return scores
