"""What an exported file says about itself, as JSON."""

import json
from dataclasses import asdict, dataclass

from ..errors import InputError
from ..files import StrPath
from .resizing import ResizeRule

FORMAT_VERSION = 1
KEY = 'mmdet_asap.json'  # among a .pt2's extra files, or an ONNX model's metadata
INPUTS = 'images', 'sizes', 'scales'
OUTPUTS = 'boxes', 'scores', 'labels', 'counts', 'masks'
OUTSIDE = 'stage__'  # starts the name of each ONNX node that is none of the network's layers


@dataclass(frozen=True)
class Metadata:
    classes: list[str]
    resize: ResizeRule
    mask_threshold: float | None = None  # None: the file gives no masks

    def to_json(self) -> str:
        return json.dumps({'format_version': FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes | None, path: StrPath) -> 'Metadata':
        try:
            content = json.loads(text or '')
            if (version := content['format_version']) == FORMAT_VERSION:
                rule = ResizeRule(**content['resize'])
                return cls(content['classes'], rule, content['mask_threshold'])
        except (ValueError, LookupError, TypeError) as error:
            raise not_ours(path) from error
        raise InputError(
            f'{path} has format version {version}, and this release reads {FORMAT_VERSION}. '
            'Upgrade mmdet_asap.'
        )


def unloadable(path: StrPath, runtime: str, error: Exception) -> InputError:
    cause = ' '.join(str(error).split())[-200:]
    return InputError(
        f'{runtime} cannot load {path} ({cause}). If the file is cut short or damaged, copy it '
        f'again. Otherwise upgrade {runtime}.'
    )


def not_ours(path: StrPath) -> InputError:
    return InputError(
        f'{path} is cut short or damaged, or is no file of `mmdet-asap export`. Copy or export it '
        'again.'
    )
