"""Keeps a Runner from overwriting its inputs, or losing a checkpoint to a write that fails."""

import filecmp
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmengine import Config, print_log
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook, Hook
from mmengine.runner import Runner

from mmdet_asap.engine.configs import input_files, sections
from mmdet_asap.engine.resume import checkpoint_steps
from mmdet_asap.files import (
    StrPath,
    check_output,
    is_input,
    make_folder,
    refuse_to_overwrite,
    replacing,
)


@contextmanager
def safe_writes(
    cfg: Config, *, testing: bool = False, more_inputs: Sequence[StrPath | None] = ()
) -> Iterator[None]:
    """Makes cfg.work_dir, and guards the writes of a Runner that is built and run in the block.

    Checkpoints, results and pictures all go through mmengine's LocalBackend.
    """
    inputs = [*input_files(cfg), *more_inputs]
    work_dir = os.path.abspath(os.path.expanduser(str(cfg.work_dir)))
    cfg.work_dir = str(make_folder(work_dir, '--work-dir'))
    for out in _result_files(cfg.get('test_evaluator' if testing else 'val_evaluator')):
        if '://' not in out:
            check_output(out, inputs)
    _spare_config_file(cfg, inputs)
    outdated: list[str] = []

    def put(_: LocalBackend, obj: bytes, filepath: StrPath) -> None:
        refuse_to_overwrite(filepath, inputs)
        with replacing(filepath) as scratch:
            scratch.write_bytes(obj)
        while outdated:
            old = Path(outdated.pop())
            # A resumed checkpoint names its run's best one, which may lie in any folder.
            beside = old.is_file() and old.parent.samefile(os.path.dirname(filepath) or '.')
            if beside and not is_input(old, [filepath, *inputs]):
                old.unlink()

    def put_text(
        backend: LocalBackend, obj: str, filepath: StrPath, encoding: str = 'utf-8'
    ) -> None:
        put(backend, obj.encode(encoding), filepath)

    def before_train(hook: Any, runner: Runner) -> None:
        stock_before_train(hook, runner)
        if isinstance(hook.file_backend, LocalBackend):
            _check_checkpoint_folder(hook, runner, inputs)
            # Stock removes an old checkpoint before it writes the new one.
            hook.file_backend.remove = hook.file_backend.rmtree = outdated.append

    stock_before_train = CheckpointHook.before_train
    with (
        patch.multiple(LocalBackend, put=put, put_text=put_text),
        patch.object(CheckpointHook, 'before_train', before_train),
        patch.object(logging, 'raiseExceptions', False),  # A full disk would fail every log line.
    ):
        yield


def _result_files(evaluator: Any) -> Iterator[str]:
    """What MMDetection's COCO metrics write when the run ends."""
    for metric in sections(evaluator):
        if prefix := metric.get('outfile_prefix'):
            kinds = ['bbox', 'segm'] if metric.get('ann_file') else ['bbox', 'segm', 'gt']
            yield from (f'{prefix}.{kind}.json' for kind in kinds)


def _spare_config_file(cfg: Config, inputs: Sequence[StrPath | None]) -> None:
    """The Runner dumps the config under its own name. That may only replace an earlier dump."""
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


def _check_checkpoint_folder(hook: Any, runner: Runner, inputs: Sequence[StrPath | None]) -> None:
    """Finds at the start a clash that would stop the training hours in."""
    folder = make_folder(hook.out_dir, 'out_dir')
    done, last = (
        (runner.epoch, runner.max_epochs) if hook.by_epoch else (runner.iter, runner.max_iters)
    )
    for prefix in ('', 'best_*_') if hook.save_best else ('',):
        for path, step in checkpoint_steps(folder, prefix + hook.filename_tmpl).items():
            due = prefix or step == last or (hook.interval > 0 and step % hook.interval == 0)
            if due and done < step <= last:
                check_output(path, inputs)


class PictureCheckHook(Hook):
    """Refuses to draw over the data set's images: a picture gets its image's name."""

    def before_test(self, runner: Runner) -> None:
        for hook in runner.hooks:
            if getattr(hook, 'draw', False) and getattr(hook, 'test_out_dir', None):
                folder = make_folder(Path(runner.log_dir, hook.test_out_dir), '--show-dir')
                dataset = runner.test_dataloader.dataset
                namesakes: dict[str, list[str]] = {name: [] for name in os.listdir(folder)}
                for index in range(len(dataset) if namesakes else 0):
                    image = dataset.get_data_info(index).get('img_path') or ''
                    namesakes.get(os.path.basename(image), []).append(image)
                for name, images in namesakes.items():
                    refuse_to_overwrite(folder / name, images)
