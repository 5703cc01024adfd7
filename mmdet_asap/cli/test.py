"""`mmdet-asap test`: evaluates a detector, with the flags of MMDetection's tools/test.py."""

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mmdet_asap.cli.run_flags import make_parser, read_config
from mmdet_asap.errors import InputError
from mmdet_asap.files import check_output, refuse_foreign

if TYPE_CHECKING:
    from mmengine import Config


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)
    if args.out and not args.out.endswith(('.pkl', '.pickle')):
        raise InputError(
            f'--out {args.out} is not a pickle file. End its name in .pkl, or for COCO results '
            'give --cfg-options test_evaluator.outfile_prefix=PREFIX.'
        )
    cfg = read_config(args, ['test'])
    if not cfg.get('test_dataloader'):
        raise InputError(f'{args.config} has no test_dataloader. Add one, to test on.')

    from mmdet.engine.hooks.utils import trigger_visualization_hook
    from mmdet.evaluation import DumpDetResults

    from mmdet_asap.engine.checkpoints import choose_checkpoint, unwrapped
    from mmdet_asap.engine.config_errors import config_errors
    from mmdet_asap.engine.configs import input_files
    from mmdet_asap.engine.rle import rle_if_possible
    from mmdet_asap.engine.runner import build_runner
    from mmdet_asap.engine.writes import safe_writes
    from mmdet_asap.predict.runtimes import RUNTIMES

    source = choose_checkpoint(cfg, args.checkpoint)
    is_exported = source.lower().endswith(tuple(RUNTIMES.values()))
    if is_exported:
        from mmdet_asap.export.scoring import use_file

        if args.tta:
            raise InputError(f'--tta needs a checkpoint, and {source} is an exported file.')
        use_file(cfg, source, args.runtime)
    elif args.runtime:
        raise InputError(f'--runtime is for an exported file, and {source} is none. Leave it out.')
    cfg.load_from = None if is_exported else source
    cfg.resume = False  # A config dumped by a resumed run has it on.
    if args.out:
        check_output(args.out, [*input_files(cfg), source])
        refuse_foreign(args.out, r'\A\x80.*pred_instances', 'a pickle of predictions')
    if args.show or args.show_dir:
        if not (cfg.get('default_hooks') or {}).get('visualization'):
            raise InputError(
                f'{args.config} has no hook that draws. '
                "Set default_hooks.visualization=dict(type='DetVisualizationHook')."
            )
        cfg = trigger_visualization_hook(cfg, args)
    if args.tta:
        _augment(cfg)
    with safe_writes(cfg, testing=True, more_inputs=[source]) as output_check, config_errors(cfg):
        runner = build_runner(cfg, output_check)
        # As init_detector does. A rescorer checks its classes against these.
        unwrapped(runner.model).dataset_meta = runner.test_evaluator.dataset_meta
        if args.out:
            runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=args.out))
        with rle_if_possible(runner):
            runner.test()


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = make_parser('test', 'Evaluate a detector.')
    parser.add_argument(
        'checkpoint',
        nargs='?',
        help="a path or URL, or an exported file (default: the config's test_checkpoint)",
    )
    parser.add_argument('--runtime', help='for an .onnx file: onnxruntime (default) or openvino')
    parser.add_argument('--out', metavar='FILE.pkl', help='save the predictions')
    parser.add_argument('--show', action='store_true', help='show the detections in a window')
    parser.add_argument(
        '--show-dir', metavar='DIR', type=os.path.expanduser, help='save pictures of the detections'
    )
    parser.add_argument('--wait-time', type=float, default=2, help='seconds a picture, for --show')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    return parser.parse_intermixed_args(argv)


def _augment(cfg: 'Config') -> None:
    """Uses the config's tta_model and tta_pipeline, or else merges each image with its mirror."""
    from mmdet_asap.engine.configs import sections

    merger = cfg.get('tta_model') or dict(
        type='DetTTAModel', tta_cfg=dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    )
    cfg.model = dict(merger, module=cfg.model)
    meta = ('img_id', 'img_path', 'ori_shape', 'img_shape', 'scale_factor')
    flips = [dict(type='RandomFlip', prob=prob) for prob in (1.0, 0.0)]
    pack = dict(type='PackDetInputs', meta_keys=(*meta, 'flip', 'flip_direction'))
    mirror = dict(type='TestTimeAug', transforms=[flips, [pack]])
    for dataset in [part for part in sections(cfg.test_dataloader) if 'pipeline' in part]:
        dataset['pipeline'] = cfg.get('tta_pipeline') or [*dataset['pipeline'][:-1], mirror]
