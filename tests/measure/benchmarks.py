"""Short runs of the benchmark command, on the demo's models."""

import json

import mmdet_asap
from mmdet_asap.cli.main import main
from mmdet_asap.engine.configs import load_config
from mmdet_asap.measure.choices import Choice


def demo(name):
    return mmdet_asap.config(f'demo/{name}.py')


def benchmark(command, work_dir, *flags):
    main(['benchmark', command, *map(str, flags), '--device', 'cpu', '--work-dir', str(work_dir)])
    return saved(command, work_dir)


def saved(command, work_dir):
    return json.loads((work_dir / f'{command}.json').read_text())


def child_config(folder, parent, text):
    path = folder / 'child.py'
    path.write_text(f'_base_ = {demo(parent)!r}\n{text}\n')
    return path


def changed(name, **options):
    """One of the demo's configs, with `__` for the dots in the keys of --cfg-options."""
    options = {key.replace('__', '.'): value for key, value in options.items()}
    return Choice(name, cfg := load_config(demo(name), options=options), cfg.test_checkpoint)
