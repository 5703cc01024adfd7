"""`mmdet-asap train`: trains a detector, with the flags of MMDetection's tools/train.py."""

import argparse
from collections.abc import Sequence

from mmdet_asap.cli.run_flags import add_resume, make_parser, read_config
from mmdet_asap.errors import InputError


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    cfg = read_config(args, ['train', 'val'])

    from mmengine.device import get_device

    from mmdet_asap.engine.config_errors import config_errors
    from mmdet_asap.engine.resume import choose_start
    from mmdet_asap.engine.runner import build_runner
    from mmdet_asap.engine.writes import safe_writes

    if not cfg.get('train_dataloader'):
        raise InputError(f'{args.config} has no train_dataloader. Add one, to train on.')
    if args.amp:
        if get_device() in ('cpu', 'mps'):
            raise InputError('--amp needs a GPU: mmengine scales the loss there. Drop the flag.')
        cfg.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
    if args.auto_scale_lr:
        if 'base_batch_size' not in (cfg.get('auto_scale_lr') or {}):
            raise InputError(
                '--auto-scale-lr needs the batch size that the rate was chosen for. '
                'Set auto_scale_lr.base_batch_size in the config.'
            )
        cfg.auto_scale_lr.enable = True
    choose_start(cfg, args.resume)
    with safe_writes(cfg) as output_check, config_errors(cfg):
        build_runner(cfg, output_check, fine_tuning=not cfg.get('resume')).train()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser('train', 'Train a detector.')
    parser.add_argument('--amp', action='store_true', help='train in mixed precision (GPU only)')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help='scale the learning rate to the batch size'
    )
    add_resume(parser)
    return parser.parse_args(argv)
