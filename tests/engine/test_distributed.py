import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mmdet_asap import demo
from mmdet_asap.cli.main import main
from mmdet_asap.engine.checkpoints import read_checkpoint
from mmdet_asap.ops.runtime import build
from tests.runs import DEMO, ROOT, SHORT_TRAINING, metrics, run

ON_CPU = {'PYTHON': sys.executable, 'CUDA_VISIBLE_DEVICES': '', 'OMP_NUM_THREADS': '1'}


@pytest.mark.usefixtures('scratch')
def test_two_ranks_on_an_empty_build_cache_give_one_ranks_map(few_scenes, tmp_path):
    options = ['--data-root', str(few_scenes)]  # Five images do not divide between two ranks.
    main(['test', DEMO, '--work-dir', str(tmp_path / 'one'), *options])
    scenes = Path(demo.data_root())
    (tmp_path / 'cache').mkdir()
    (tmp_path / 'cache' / scenes.name).symlink_to(scenes)
    # The ranks race to store their builds. What a compiler does in between is beside the point.
    compiler = ['sh', '-c', 'for out; do :; done; cp "$0" "$out"', str(build.library_path())]
    env = {**os.environ, **ON_CPU, 'MMDET_ASAP_CACHE': str(tmp_path / 'cache')}
    env['CXX'] = shlex.join(compiler)
    run(ROOT / 'tools/dist_test.sh', DEMO, 2, '--work-dir', tmp_path / 'two', *options, env=env)
    assert len(list((tmp_path / 'cache').rglob('*.so'))) == 1
    assert 'GPU number: 2' in next(tmp_path.glob('two/*/*.log')).read_text()
    one, two = (metrics(tmp_path / name)['coco/bbox_mAP'] for name in ('one', 'two'))
    assert two == one > 0.3


def test_two_nodes_share_an_epoch(tmp_path):
    with socket.create_server(('127.0.0.1', 0)) as free:
        env = {**os.environ, **ON_CPU, 'NNODES': '2', 'PORT': str(free.getsockname()[1])}
    command = [ROOT / 'tools/dist_train.sh', DEMO, '1', '--work-dir', tmp_path]
    command += ['--cfg-options', *SHORT_TRAINING]
    with subprocess.Popen(command, env={**env, 'NODE_RANK': '1'}) as other:
        try:
            run(*command, env={**env, 'NODE_RANK': '0'})
            assert other.wait(60) == 0
        finally:
            other.terminate()
    assert read_checkpoint(tmp_path / 'epoch_1.pth')['meta']['iter'] == 1  # One rank takes two.


@pytest.mark.parametrize('arguments', [[], [DEMO], [DEMO, '0'], [DEMO, '--tta'], ['2']])
def test_the_scripts_need_a_config_and_a_count(arguments):
    done = subprocess.run([ROOT / 'tools/dist_test.sh', *arguments], capture_output=True, text=True)
    assert done.returncode == 2 and 'number of ranks' in done.stderr


def test_the_group_and_its_threads_end_before_python_does():
    script = """
import atexit, weakref, mmengine, torch
from mmdet_asap.engine.distributed import start_ranks
atexit.register(lambda: print(group()))
start_ranks(mmengine.Config(dict(launcher='pytorch')))
group = weakref.ref(torch.distributed.group.WORLD)
"""
    alone = dict(RANK='0', WORLD_SIZE='1', MASTER_ADDR='127.0.0.1', MASTER_PORT='0')
    assert run(sys.executable, '-c', script, env=os.environ | ON_CPU | alone).endswith('None\n')
