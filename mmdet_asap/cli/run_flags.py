"""The flags that the commands which run a config share."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdet_asap.stack.packages import require_stack

if TYPE_CHECKING:
    from mmengine import Config


def make_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f'mmdet-asap {command}', description=description)
    parser.add_argument('config', help='a config file, or the name of a shipped one')
    parser.add_argument('--data-root', metavar='DIR', help="replaces the data sets' data_root")
    parser.add_argument(
        '--work-dir', metavar='DIR', help='where logs and results go (default: work_dirs/CONFIG)'
    )
    add_cfg_options(parser)
    parser.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        default='none',
        help='what started the ranks of a distributed run',
    )
    parser.add_argument(
        '--local_rank', '--local-rank', type=int, default=0, help='set by the launcher'
    )
    return parser


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    """Adds --cfg-options. mmengine's own action for it would make --help wait for torch."""
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        type=_assignment,
        metavar='KEY=VALUE',
        help='changes to the config, such as model.test_cfg.rpn.nms.gamma=0.4',
    )


def add_resume(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help="go on from this checkpoint (default: the work directory's newest whole one)",
    )


def parse_options(assignments: Sequence[str]) -> dict[str, Any]:
    """The values of --cfg-options, read as mmengine reads them."""
    from mmengine import DictAction

    pairs = (text.split('=', maxsplit=1) for text in assignments)
    return {key: DictAction._parse_iterable(value) for key, value in pairs}


def read_config(args: argparse.Namespace, splits: Sequence[str]) -> 'Config':
    """Loads the config that `make_parser`'s flags name, with their changes applied."""
    require_stack()

    from mmdet_asap.engine.configs import load_config

    os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    options = {'launcher': args.launcher, **parse_options(args.cfg_options)}
    cfg = load_config(args.config, options=options, data_root=args.data_root, splits=splits)
    cfg.work_dir = args.work_dir or cfg.get('work_dir') or f'./work_dirs/{Path(args.config).stem}'
    return cfg


def _assignment(text: str) -> str:
    if '=' not in text or any(text.count(a) != text.count(b) for a, b in ('()', '[]')):
        raise argparse.ArgumentTypeError(f'{text!r} is not KEY=VALUE; write lists with no spaces')
    return text
