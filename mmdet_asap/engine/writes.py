"""Keeps a Runner from replacing a user's file, or losing a checkpoint to a write that fails."""

import filecmp
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmengine import Config, print_log
from mmengine.fileio import LocalBackend, register_backend
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner
from PIL import Image

from mmdet_asap.engine.configs import input_files, sections
from mmdet_asap.engine.resume import checkpoint_steps
from mmdet_asap.errors import InputError
from mmdet_asap.files import StrPath, check_output, is_input, make_folder, refuse_foreign, replacing

# How MMDetection's COCO metrics begin their files, and their keys in the order written.
_RESULTS = r'\A\[(\]\Z|\{"image_id": [^\n,]+, "bbox": \[[^\n\]]+\], "score": [^\n,]+, "category_id)'
_RESULT_MARKS = {'bbox': _RESULTS, 'segm': _RESULTS, 'gt': 'converted by mmdet CocoMetric'}


@contextmanager
def safe_writes(
    cfg: Config, *, testing: bool = False, more_inputs: Sequence[StrPath | None] = ()
) -> Iterator[Hook]:
    """Makes cfg.work_dir, and guards the writes of a Runner that is built and run in the block.

    Yields an `OutputCheckHook` to register with that Runner.
    """
    inputs = [*input_files(cfg), *more_inputs]
    work_dir = os.path.abspath(os.path.expanduser(str(cfg.work_dir)))
    cfg.work_dir = str(make_folder(work_dir, '--work-dir'))
    _check_result_files(cfg.get('test_evaluator' if testing else 'val_evaluator'), inputs)
    _keep_config_file(cfg, inputs)
    outdated: list[Path] = []

    class WholeFileBackend(LocalBackend):
        """mmengine writes checkpoints, results and pictures through this."""

        def put(self, obj: bytes, filepath: StrPath) -> None:
            with replacing(filepath) as scratch:
                scratch.write_bytes(obj)
            while outdated:
                old = outdated.pop()
                # A resumed checkpoint names its run's best one, which may lie in any folder.
                beside = old.is_file() and old.parent.samefile(Path(filepath).parent)
                if beside and not is_input(old, [filepath, *inputs]):
                    old.unlink()

        def put_text(self, obj: str, filepath: StrPath, encoding: str = 'utf-8') -> None:
            self.put(obj.encode(encoding), filepath)

        def remove(self, filepath: StrPath) -> None:
            """Defers until the next write, as CheckpointHook deletes before it saves."""
            outdated.append(Path(filepath))

    register_backend('local', WholeFileBackend, force=True, prefixes='')
    try:
        yield OutputCheckHook(inputs)
    finally:
        register_backend('local', LocalBackend, force=True, prefixes='')


class OutputCheckHook(Hook):
    """Stops a run at its start if a later checkpoint or picture would replace a user's file."""

    priority = 'LOWEST'  # CheckpointHook must have chosen its folder.

    def __init__(self, inputs: Sequence[StrPath | None]) -> None:
        self.inputs = inputs

    def before_train(self, runner: Runner) -> None:
        for hook in runner.hooks:
            if isinstance(hook, CheckpointHook) and isinstance(hook.file_backend, LocalBackend):
                for path in _coming_checkpoints(hook, runner):
                    check_output(path, self.inputs)
                    if not runner.cfg.get('resume'):  # A killed run's last file may be garbled.
                        refuse_foreign(path, 'mmengine_version', 'a checkpoint of a training')

    def before_test(self, runner: Runner) -> None:
        for hook in runner.hooks:
            if getattr(hook, 'draw', False) and getattr(hook, 'test_out_dir', None):
                folder = make_folder(Path(runner.log_dir, hook.test_out_dir), '--show-dir')
                _check_drawings(folder, runner.test_dataloader.dataset)


def _check_result_files(evaluator: Any, inputs: Sequence[StrPath | None]) -> None:
    for metric in sections(evaluator):
        prefix = metric.get('outfile_prefix')
        if prefix and '://' not in prefix:
            for kind in ['bbox', 'segm'] if metric.get('ann_file') else _RESULT_MARKS:
                check_output(path := f'{prefix}.{kind}.json', inputs)
                refuse_foreign(path, _RESULT_MARKS[kind], "a file of MMDetection's COCO metric")


def _keep_config_file(cfg: Config, inputs: Sequence[StrPath | None]) -> None:
    """Keeps the Runner's dump of the config from replacing anything but an earlier dump."""
    dump = Path(cfg.work_dir, Path(cfg.filename).name)
    copies = dump.parent.glob('*/vis_data/config.py')  # Each run leaves one.
    if not os.path.lexists(dump) or (
        dump.is_file()
        and not is_input(dump, inputs)
        and any(filecmp.cmp(dump, copy, shallow=False) for copy in copies)
    ):
        return
    print_log(f"{dump} stays as it is. This run's config is saved beside it, named by the time.")
    object.__setattr__(cfg, '_filename', None)


def _coming_checkpoints(hook: Any, runner: Runner) -> Iterator[Path]:
    """Yields the existing files that a CheckpointHook would overwrite in this run."""
    folder = make_folder(hook.out_dir, 'out_dir')
    done, last = (
        (runner.epoch, runner.max_epochs) if hook.by_epoch else (runner.iter, runner.max_iters)
    )
    for prefix in ('', 'best_*_') if hook.save_best else ('',):
        for path, step in checkpoint_steps(folder, prefix + hook.filename_tmpl).items():
            due = prefix or step == last or (hook.interval > 0 and step % hook.interval == 0)
            if due and done < step <= last:
                yield path


def _check_drawings(folder: Path, dataset: Any) -> None:
    """Refuses to replace a picture that is no earlier drawing, which has twice its image's area."""
    names = set(os.listdir(folder))
    for info in map(dataset.get_data_info, range(len(dataset) if names else 0)):
        drawing = folder / os.path.basename(image := info.get('img_path') or '')
        if drawing.name in names:
            check_output(drawing, [image])
            if _pixels(drawing) != 2 * _pixels(image):
                raise InputError(
                    f'{drawing} is not a drawing of detections, so it stays. Move it, or give '
                    'another --show-dir.'
                )


def _pixels(path: StrPath) -> float:
    try:
        with Image.open(path) as image:
            return image.width * image.height
    except OSError:
        return math.nan
