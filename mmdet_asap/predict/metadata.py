"""What an exported file says about itself: its inputs and outputs, its JSON and its checksum."""

import hashlib
import json
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ..errors import InputError
from ..files import StrPath
from .resizing import ResizeRule

FORMAT_VERSION = 2
KEY = 'mmdet_asap.json'  # among a .pt2's extra files, or an ONNX model's metadata
CHECKSUM_KEY = 'mmdet_asap.sha256'  # the last entry of an ONNX model's metadata
CHECKSUM_DIGITS = 64
INPUTS = 'images', 'sizes', 'scales', 'original_sizes'  # most files take the first three
OUTPUTS = 'boxes', 'scores', 'labels', 'counts', 'masks'  # most files give the first four
HEAD_OUTPUT = 'head_output_{}'  # names the heads' raw outputs within a graph, from 0
OUTSIDE = 'stage__'  # starts the name of each ONNX node that is none of the network's layers
# Marks the layers that run in the file's precision: it starts their names in an ONNX graph, and is
# a key of their custom metadata in a .pt2.
TAKES_PRECISION = 'network__'

# Protobuf's framing of our entry in an ONNX model: the key, and the value's tag and length.
_ENTRY = re.compile(rb'\n\x0f' + re.escape(KEY.encode()) + rb'\x12[\x80-\xff]*[\x00-\x7f]')


@dataclass(frozen=True)
class WholeMasks:
    """How masks that span the whole input are brought to the picture. See `WholeMaskSettings`."""

    stride: int | None  # of their cells, in the input. None: they span it exactly.
    crops: bool  # whether the padding is cut off before the second resize, or after it
    scored: bool  # whether the finished mask gives the box, and scales the score
    swaps_scales: bool = False  # without `crops`, the height takes the width's scale, and back


@dataclass(frozen=True)
class Metadata:
    classes: list[str]
    resize: ResizeRule
    mask_threshold: float | None = None  # None: the file gives no masks
    final_score_thr: float | Sequence[float] | None = None  # which the graph applies
    takes_original_sizes: bool = False
    batch_size: int | None = None  # the only one that the graph takes. None: any
    whole_masks: WholeMasks | None = None  # None: any masks span their boxes
    network: str = 'fp32'  # the precision of its layers
    runtime: str | None = None  # the fastest one for an .onnx file
    format_version: int = FORMAT_VERSION  # 1 has only the first three fields

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: bytes, path: StrPath) -> 'Metadata':
        try:
            # JSON is ASCII here, and in an .onnx file other bytes follow it.
            content, _ = json.JSONDecoder().raw_decode(text.decode('latin-1'))
            if (version := content['format_version']) <= FORMAT_VERSION:
                if masks := content.get('whole_masks'):
                    content['whole_masks'] = WholeMasks(**masks)
                return cls(**{**content, 'resize': ResizeRule(**content['resize'])})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise damaged(path) from error
        raise InputError(
            f'{path} has format version {version}, and this release reads {FORMAT_VERSION}. '
            'Upgrade mmdet_asap.'
        )


def checksum(content: bytes) -> bytes:
    """The digits with which an .onnx file ends: the SHA-256 of all that precedes them."""
    return hashlib.sha256(memoryview(content)[:-CHECKSUM_DIGITS]).hexdigest().encode()


def read_onnx_metadata(path: StrPath) -> Metadata:
    """Reads an .onnx file's metadata without a runtime, since it says which runtime to use.

    Raises InputError if the file's checksum does not fit. The runtimes notice no damage.
    """
    content = Path(path).read_bytes()
    has_checksum = CHECKSUM_KEY.encode() in content[-2 * CHECKSUM_DIGITS :]
    if has_checksum and not content.endswith(checksum(content)):
        raise InputError(
            f'{path} is damaged or was edited: its checksum does not fit. Copy or export it again.'
        )
    if not (entry := _ENTRY.search(content)):
        raise damaged(path)
    return Metadata.from_json(content[entry.end() :], path)


def brief(error: BaseException) -> str:
    """A library's error, short enough to quote in a message of one line."""
    return textwrap.shorten(f'{type(error).__name__}: {error}', 250)


def unloadable(path: StrPath, runtime: str, error: Exception) -> InputError:
    return InputError(
        f'{runtime} cannot load {path} ({brief(error)}). If the file is cut short or damaged, copy '
        f'it again. Otherwise upgrade {runtime}.'
    )


def damaged(path: StrPath) -> InputError:
    return InputError(
        f'{path} is cut short or damaged, or is no file of `mmdet-asap export`. Copy or export it '
        'again.'
    )
