"""`mmdet-asap rescore`: trains a rescorer, applies it to a results file, and reports on it."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from mmdet_asap.cli.run_flags import add_cfg_options, add_resume, parse_options
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign

_MOST_IMAGES = 100
# `apply` writes an entry on each line, with a score of many digits unless it kept the old ones.
_RESULTS_MARK = r'\A\[(\]\n\Z|\{"[^\n]*\},\n\{"|\{"[^\n]*"score": \d\.\d{9}[^\n]*\}\]\n\Z)'


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    args.run(args)


def _train(args: argparse.Namespace) -> None:
    from mmdet_asap.engine.checkpoints import use_safe_loaders
    from mmdet_asap.engine.config_errors import config_errors
    from mmdet_asap.engine.configs import input_files, load_config
    from mmdet_asap.engine.distributed import start_ranks
    from mmdet_asap.engine.resume import choose_start
    from mmdet_asap.engine.writes import safe_writes
    from mmdet_asap.rescoring.training import read_splits, train_rescorer

    cfg = load_config(args.config, options=parse_options(args.cfg_options), splits=())
    if 'batch_size' not in cfg:
        raise InputError(
            f"{args.config} is not a rescorer's config. Use or inherit one from "
            'configs/rescoring, or leave out --config.'
        )
    cfg.work_dir = args.work_dir
    cfg.launcher = args.launcher or ('pytorch' if 'TORCHELASTIC_RUN_ID' in os.environ else 'none')
    splits = read_splits(
        args.detections, args.annotations, args.val_annotations, args.val_detections
    )
    choose_start(cfg, args.resume)
    data = [args.detections, args.annotations, args.val_annotations, args.val_detections]
    use_safe_loaders()
    # The rescorer's own types are in no registry, and name their own mistakes.
    runner_parts = [value for key, value in cfg.items() if key != 'model']
    with safe_writes(cfg, more_inputs=data) as output_check, config_errors(runner_parts):
        check_output(out := Path(cfg.work_dir, 'rescorer.pth'), [*data, *input_files(cfg)])
        refuse_foreign(out, 'format_version.*keep_scores', 'a rescorer')
        start_ranks(cfg)
        train_rescorer(cfg, *splits, output_check)


def _apply(args: argparse.Namespace) -> None:
    from mmdet_asap.rescoring.results import rescore_results

    check_output(args.out, [args.rescorer, args.detections, args.annotations])
    refuse_foreign(args.out, _RESULTS_MARK, 'an output of `mmdet-asap rescore apply`')
    rescored = rescore_results(args.rescorer, args.detections, args.annotations)
    rescored.write(args.out)
    print(*rescored.summary(), f'Wrote {args.out}', sep='\n')


def _report(args: argparse.Namespace) -> None:
    from mmdet_asap.measure.rescoring.report import check_folder, write_report
    from mmdet_asap.rescoring.results import rescore_results

    if not 0 <= args.top <= _MOST_IMAGES:
        raise InputError(f'--top is {args.top}. Give a number of images from 0 to {_MOST_IMAGES}.')
    check_folder(Path(args.work_dir).expanduser())
    if args.image_root and not os.path.isdir(args.image_root):
        raise InputError(f'--image-root {args.image_root} is not a folder. Check the path.')
    rescored = rescore_results(args.rescorer, args.detections, args.annotations)
    print(write_report(rescored, args.work_dir, args.image_root, args.top))
    print(f'Wrote the report to {args.work_dir}')


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap rescore', description="Raise a detector's AP by rescoring its detections."
    )
    commands = parser.add_subparsers(required=True, metavar='{train,apply,report}')

    def command(name: str, purpose: str, annotations: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=purpose, description=f'{purpose.capitalize()}.')
        if name != 'train':
            sub.add_argument('rescorer', help='the rescorer.pth that train wrote')
        sub.add_argument('--detections', required=True, help='COCO results, plain or gzipped')
        sub.add_argument('--annotations', required=True, help=f'COCO annotations of {annotations}')
        return sub

    train = command('train', 'train a rescorer', 'the training images')
    train.set_defaults(run=_train)
    train.add_argument('--val-annotations', required=True, help='those of the validation images')
    train.add_argument('--val-detections', help='their results, if not in --detections')
    train.add_argument('--work-dir', required=True, help='folder for rescorer.pth and the logs')
    train.add_argument(
        '--config',
        default='rescoring/pairwise.py',
        help='a path, or a shipped config (default: %(default)s)',
    )
    add_cfg_options(train)
    add_resume(train)
    train.add_argument(
        '--launcher',
        choices=['none', 'pytorch', 'slurm', 'mpi'],
        help='default: pytorch under torchrun, else none',
    )

    apply = command('apply', 'rewrite the scores of a results file', 'the images to rescore')
    apply.set_defaults(run=_apply)
    apply.add_argument('--out', required=True, help='the new results file (.json or .json.gz)')

    report = command('report', 'show what a rescorer changes', 'the images to report on')
    report.set_defaults(run=_report)
    report.add_argument('--work-dir', required=True, help='folder for the tables and figures')
    report.add_argument('--image-root', help='folder of the images (default: draw boxes alone)')
    report.add_argument('--top', type=int, default=16, help='images a figure (default: 16)')
    return parser
