"""Finding nvcc, and linking with a toolkit that is laid out as pip's is."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from mmdet_asap.errors import BuildError
from mmdet_asap.ops.runtime import nvcc, toolchain


@pytest.fixture
def pips_toolkit(monkeypatch, tmp_path):
    """Where pip would put nvcc for this torch."""
    monkeypatch.setattr(torch.version, 'cuda', '13.0')
    monkeypatch.syspath_prepend(tmp_path)
    for name in 'CUDA_HOME', 'CUDA_PATH':
        monkeypatch.delenv(name, raising=False)
    return tmp_path / 'nvidia/cu13'


def stand_in(home):
    (home / 'bin').mkdir(parents=True)
    (home / 'bin/nvcc').touch(0o755)
    return str(home / 'bin/nvcc')


def test_pips_nvcc_comes_after_cuda_home_and_before_the_path(pips_toolkit, monkeypatch, tmp_path):
    pips, systems, chosen = map(stand_in, [pips_toolkit, tmp_path / 'system', tmp_path / 'chosen'])
    monkeypatch.setenv('PATH', str(tmp_path / 'system/bin'))
    assert nvcc.find() == pips
    monkeypatch.setattr(torch.version, 'cuda', '12.8')
    assert nvcc.find() == systems
    monkeypatch.setattr(torch.version, 'cuda', '13.0')
    monkeypatch.setenv('CUDA_HOME', str(tmp_path / 'chosen'))
    assert nvcc.find() == chosen


def test_without_nvcc_the_cure_is_the_documented_pip_command(pips_toolkit, monkeypatch):
    monkeypatch.setattr(nvcc, 'find', lambda: None)
    with pytest.raises(BuildError) as caught:
        nvcc.command()
    command = re.search('`(pip install .*?)`', str(caught.value))[1]
    assert command in (Path(__file__).parents[2] / 'docs/cuda.md').read_text()


def test_cuda_13_leaves_out_the_cards_that_it_dropped(pips_toolkit, monkeypatch):
    monkeypatch.setenv('TORCH_CUDA_ARCH_LIST', '6.1 7.0 7.5')
    assert nvcc.architectures() == ['sm_75']
    monkeypatch.setenv('TORCH_CUDA_ARCH_LIST', '7.0')
    with pytest.raises(BuildError, match='7.5 or later is listed'):
        nvcc.architectures()
    monkeypatch.setattr(torch.version, 'cuda', '12.8')
    assert nvcc.architectures() == ['sm_70']


@pytest.mark.skipif(not nvcc.find(), reason='no nvcc')
def test_the_library_links_where_the_toolkit_has_no_lib64(request, tmp_path):
    plan = subprocess.run([nvcc.find(), '--dryrun', 'x.cu'], capture_output=True, text=True).stderr
    real = Path(re.search('TOP=(.*)', plan)[1]).resolve()
    runtimes = list(real.glob('lib*/libcudart_static.a'))
    if not runtimes:
        pytest.skip("this toolkit is spread over the system's folders")
    home = request.getfixturevalue('pips_toolkit')
    (home / 'bin').mkdir(parents=True)
    for tool in (real / 'bin').iterdir():  # nvcc finds the rest from its own real place
        link = shutil.copy if tool.name == 'nvcc' else lambda tool, path: path.symlink_to(tool)
        link(tool, home / 'bin' / tool.name)
    (home / 'include').symlink_to(real / 'include')
    (home / 'lib').symlink_to(runtimes[0].parent)

    source = tmp_path / 'user.cpp'
    source.write_text('extern "C" int cudaGetLastError(); int f() { return cudaGetLastError(); }')
    recipe = nvcc.recipe(['sm_75'])
    assert recipe.link[0] == str(home / 'bin/nvcc')
    strict = ['-Xcompiler=-fPIC', '-Xlinker=--no-undefined']
    toolchain.run([*recipe.link, *strict, str(source)], tmp_path / 'user.so', recipe)
    assert (tmp_path / 'user.so').stat().st_size > 100_000  # the runtime is in it
