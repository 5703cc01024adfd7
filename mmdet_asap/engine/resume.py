"""Chooses the checkpoint from which a training goes on."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mmengine import Config, print_log

from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.engine.configs import sections
from mmdet_asap.engine.weights import DamagedCheckpointError
from mmdet_asap.errors import InputError
from mmdet_asap.files import replacing


def choose_start(cfg: Config, resume: str | None) -> None:
    """Applies --resume, which is None, 'auto' or a checkpoint, and the config's own `resume`."""
    if resume and resume != 'auto':
        cfg.resume, cfg.load_from = True, resume
    elif resume or (cfg.get('resume') and not cfg.get('load_from')):
        # With nothing to resume, a job that always gives the flag must still get its load_from.
        weights = None if cfg.get('resume') else cfg.get('load_from')
        cfg.resume = _point_at_newest(cfg)
        cfg.load_from = None if cfg.resume else weights


def checkpoint_steps(folder: Path, template: str) -> dict[Path, int]:
    """The epoch or iteration of each file named by a template such as 'epoch_{}.pth'."""
    parts = [re.escape(part).replace(r'\*', '.*') for part in re.split('{.*?}', template)]
    pattern = re.compile(r'(\d+)'.join(parts))
    found = ((path, pattern.fullmatch(path.name)) for path in folder.glob('*'))
    return {path: int(match[1]) for path, match in found if match and match.groups()}


def _point_at_newest(cfg: Config) -> bool:
    """Makes last_checkpoint, which the Runner follows, name the newest whole checkpoint, if any.

    A kill can leave that file empty or behind, and in a moved folder it names the old place.
    """
    work_dir = Path(os.path.abspath(os.path.expanduser(str(cfg.work_dir))))
    pointer = work_dir / 'last_checkpoint'
    named = os.fsdecode(pointer.read_bytes()).strip('\0 \r\n') if pointer.is_file() else ''
    paths = set(_checkpoints(cfg, work_dir))
    if not paths:
        if not named:
            print_log(f'{work_dir} holds no checkpoint to resume, so training starts anew.')
        return bool(named)

    # By when they were saved: a higher epoch may be left from an earlier, longer run.
    saved = {}
    for path in paths:
        try:
            meta = read_checkpoint(path, lazy=True).get('meta', {})
            saved[path] = meta.get('time', ''), meta.get('iter', 0), path.name
        except DamagedCheckpointError:
            print_log(f'{path} is damaged, and is passed over.')
    for path in sorted(saved, key=saved.__getitem__, reverse=True):
        try:
            read_checkpoint(path)
        except DamagedCheckpointError:
            print_log(f'{path} is damaged, and is passed over.')
            continue
        if str(path) != named:
            with replacing(pointer) as scratch:
                scratch.write_bytes(os.fsencode(path))
        return True
    raise InputError(
        f'Every checkpoint in {min(paths).parent} is damaged, so there is nothing to resume. '
        'Restore one, or leave out --resume to start anew.'
    )


def _checkpoints(cfg: Config, work_dir: Path) -> Iterator[Path]:
    """Yields the files that the config's CheckpointHooks may have written."""
    for hook in [{}, *sections([cfg.get('default_hooks'), cfg.get('custom_hooks')])]:
        moved = hook.get('out_dir') and 'CheckpointHook' in str(hook.get('type'))
        folder = Path(hook['out_dir'], work_dir.name) if moved else work_dir
        template = hook.get('filename_tmpl')
        for name in [template] if template else ['epoch_{}.pth', 'iter_{}.pth']:
            yield from checkpoint_steps(folder, name)
