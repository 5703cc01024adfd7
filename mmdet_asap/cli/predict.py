"""`mmdet-asap predict`: runs a config or an exported file on a picture, a folder or a video."""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmdet_asap.cli.run_flags import add_cfg_options, parse_options
from mmdet_asap.errors import InputError
from mmdet_asap.files import make_folder
from mmdet_asap.stack.packages import require_stack

if TYPE_CHECKING:
    from mmdet_asap.predict.detector import Detector

_SCORE_THR = 0.3


def main(argv: Sequence[str]) -> None:
    args = _parse(argv)

    from mmdet_asap.predict.drawing import draw
    from mmdet_asap.predict.outputs import CocoFile, DrawnPictures, DrawnVideo
    from mmdet_asap.predict.pictures import Video, is_video

    skipped = []

    def skip(error: InputError) -> None:
        skipped.append(str(error))
        print(f'Skipped: {error}', file=sys.stderr)

    source = args.source or _demo_scenes()
    files = _files(source, skip)
    root = source if source.is_dir() else source.parent
    names = {str(file): file.relative_to(root).as_posix() for file in files}
    video = Video(source) if is_video(source) else None
    detector = _load(args)
    has_own = detector.final_score_thr is not None
    score_thr = _SCORE_THR if args.score_thr is None and not has_own else args.score_thr

    out = make_folder(args.out, '--out')
    with ExitStack() as stack:
        coco = stack.enter_context(
            closing(CocoFile(out / 'detections.json', detector.classes, files))
        )
        drawn: DrawnPictures | DrawnVideo | None = None
        if args.draw:
            if video:
                drawn = DrawnVideo(out / 'drawn', source, video.rate)
            else:
                drawn = DrawnPictures(out / 'drawn', list(names.values()), files)
            stack.callback(drawn.close)

        def write(key: Any, picture: Any, found: Any) -> None:
            found = found.with_mask_boxes().above(score_thr)
            name, (height, width) = (
                f'{source.name}#{key}' if video else names[key],
                picture.shape[:2],
            )
            image = {'file_name': name, 'width': width, 'height': height}
            coco.add({**image, 'frame_id': key} if video else image, found)
            if drawn:
                side = max(height, width)
                if args.tile:  # Such a picture is looked at both whole and closely.
                    side = min(side, math.isqrt(side * args.tile))
                draw(picture, found, detector.classes, side)
                drawn.add(name, picture)

        stream = stack.enter_context(closing(detector.stream(video or files, skip)))
        seconds = _run(stream, write, video.count if video else len(files))
    if coco.images:
        kind = ('frame' if video else 'picture') + 's' * (coco.images > 1)
        print(
            f'Found {coco.annotations:,} objects in {coco.images:,} {kind}, at '
            f'{coco.images / seconds:.3g} frames a second.\n'
            f'Saved {coco.path}' + (f', and the drawings in {out / "drawn"}.' if drawn else '.')
        )
    if skipped:
        raise InputError(f'Skipped {len(skipped)} of the inputs. Each is named above.')


def _run(results: Iterable[Any], write: Callable[..., None], total: int) -> float:
    """Writes each result while the next is made, shows the progress, and returns the seconds.

    A signal stops only the main thread, so no write is left half done.
    """
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        '{task.description}',
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    start, task = time.perf_counter(), bar.add_task('', total=total or None)
    writing: Future[None] | None = None
    with bar, ThreadPoolExecutor(1) as writer:
        for done, result in enumerate(results, 1):
            if writing:
                writing.result()
            writing = writer.submit(write, *result)
            rate = done / (time.perf_counter() - start)
            bar.update(task, advance=1, description=f'{rate:.3g} frames a second')
        if writing:
            writing.result()
    return time.perf_counter() - start


def _demo_scenes() -> Path:
    from mmdet_asap.demo import data_root

    print("No --source was given, so the demo's scenes stand in.")
    return Path(data_root(), 'val2017')


def _files(source: Path, skip: Callable[[InputError], None]) -> list[Path]:
    from mmdet_asap.predict.pictures import PICTURES, VIDEOS, is_video, pictures_in

    if not source.exists():
        raise InputError(f'--source {source} does not exist. Give a picture, a folder or a video.')
    if not source.is_dir():
        return [source]
    found = pictures_in(source, skip, PICTURES | VIDEOS)
    files, videos = [own for own in found if not is_video(own)], list(filter(is_video, found))
    if not files:
        raise InputError(f'--source {source} holds no pictures. For a video, give its file.')
    for video in videos:
        print(f'Left out {video}: give a video as --source on its own.', file=sys.stderr)
    return files


def _load(args: argparse.Namespace) -> 'Detector':
    from mmdet_asap.predict.detector import Detector, is_exported

    model = args.model
    if not is_exported(model):
        require_stack()

        from mmdet_asap.engine.configs import load_config

        model = load_config(model, options=parse_options(args.cfg_options), splits=())
    elif args.cfg_options:
        raise InputError(f'--cfg-options cannot change {model}. Give them to `mmdet-asap export`.')
    keys = 'tile', 'overlap', 'runtime', 'threads', 'device', 'network'
    options = {key: value for key in keys if (value := getattr(args, key)) is not None}
    return Detector(model, args.checkpoint, masks='rle', **options)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog='mmdet-asap predict', description='Detect in a picture, a folder or a video.'
    )

    def path(text: str) -> Path:
        return Path(os.path.expanduser(text))

    add = parser.add_argument
    add(
        'model',
        metavar='CONFIG|FILE',
        help='a config, the name of a shipped one, or an exported file',
    )
    add('checkpoint', nargs='?', help="a path or URL (default: the config's test_checkpoint)")
    add('--source', type=path, help="a picture, a folder or a video (default: the demo's scenes)")
    add('--out', metavar='DIR', type=path, default='work_dirs/predict', help='default: %(default)s')
    add(
        '--score-thr',
        type=float,
        metavar='S',
        help=f"keep scores above this (default: the model's final_score_thr, or else {_SCORE_THR})",
    )
    add('--no-draw', dest='draw', action='store_false', help='write only detections.json')
    add('--tile', type=int, metavar='SIDE', help='cut larger pictures into tiles of this side')
    add('--overlap', type=float, metavar='SHARE', help='of neighbouring tiles (default: 0.2)')
    add('--network', help="for a config: fp32, bf16 or int8 (default: the config's)")
    add('--device', help='for a config: such as cuda (default: cpu)')
    add('--runtime', help='for an .onnx file: onnxruntime or openvino')
    add('--threads', type=int, metavar='N', help="the model's threads")
    add_cfg_options(parser)
    args = parser.parse_intermixed_args(argv)
    if args.score_thr is not None and not 0 <= args.score_thr <= 1:
        parser.error('--score-thr takes a number from 0 to 1')
    if args.overlap is not None and args.tile is None:
        parser.error('--overlap needs --tile')
    return args
