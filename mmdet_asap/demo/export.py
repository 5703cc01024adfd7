"""Shrinks a training checkpoint for shipping: `python -m mmdet_asap.demo.export IN.pth OUT.pth`."""

import argparse
from pathlib import Path

import torch

from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign, replacing


def export(source: str | Path, target: str | Path) -> None:
    """Keeps the class names and the weights, in fp16. Loading them casts back to fp32."""
    check_output(target, [source])
    refuse_foreign(target, r'meta.{1,20}dataset_meta.*HalfStorage', 'a shrunk checkpoint')
    checkpoint = read_checkpoint(source)
    if 'state_dict' not in checkpoint or 'dataset_meta' not in checkpoint.get('meta', {}):
        raise InputError(f'{source} names no classes. Give a checkpoint that training wrote.')
    weights = {name: _shrunk(value) for name, value in checkpoint['state_dict'].items()}
    meta = dict(dataset_meta=dict(checkpoint['meta']['dataset_meta']))
    with replacing(target) as scratch, scratch.open('wb') as file:
        torch.save(dict(meta=meta, state_dict=weights), file)


def _shrunk(value: torch.Tensor) -> torch.Tensor:
    """Casts to fp16, unless that overflows, as a variance can."""
    return value.half() if value.is_floating_point() and value.half().isfinite().all() else value


if __name__ == '__main__':
    parser = argparse.ArgumentParser(description=export.__doc__)
    parser.add_argument('source', help='a checkpoint that training wrote')
    parser.add_argument('target', help='the file to write')
    try:
        export(**vars(parser.parse_args()))
    except InputError as error:
        parser.exit(1, f'mmdet-asap: error: {error}\n')
