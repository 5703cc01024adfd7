"""The build and its cache, with a shell script for a compiler."""

import errno
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from mmdet_asap.errors import BuildError
from mmdet_asap.ops.runtime import build, nvcc, toolchain

# It fails on a path that was split, and runs $BEFORE and $HALFWAY as it writes $out.
COMPILER = """#!/bin/sh
for word; do
  case $word in -I*|-L*) path=${word#-?};; /*) path=$word;; -*) path=/;; *) exit 9;; esac
  test "$last" = -isystem && path=/  # torch 2.1 lists folders that it lacks
  test "$last" = -o && out=$word || test -e "$path" || exit 9
  last=$word
done
echo "$out" >> "$0.calls"
eval "$BEFORE"
head -c 100 "$0.so" > "$out"
eval "$HALFWAY"
cat "$0.so" > "$out"
"""


@pytest.fixture(scope='module')
def empty_library(tmp_path_factory):
    path = tmp_path_factory.mktemp('empty') / 'empty.so'
    subprocess.run([*toolchain.compiler(), '-shared', '-xc++', os.devnull, '-o', path], check=True)
    return path


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch, empty_library):
    """Stands for both g++ and nvcc. Every folder of the build has a space in its name."""
    script = tmp_path / 'my toolkit/bin/nvcc'
    script.parent.mkdir(parents=True)
    script.write_text(COMPILER)
    script.chmod(0o755)
    shutil.copy(empty_library, f'{script}.so')
    monkeypatch.setenv('CXX', shlex.quote(str(script)))
    monkeypatch.setenv('CUDA_HOME', str(script.parents[1]))
    monkeypatch.setenv('MMDET_ASAP_CACHE', str(tmp_path / 'my cache'))
    (tmp_path / 'my temp').mkdir()
    monkeypatch.setattr(tempfile, 'tempdir', str(tmp_path / 'my temp'))
    sources = shutil.copytree(toolchain.SOURCES, tmp_path / 'my sources')
    for module in (build, nvcc, toolchain):
        monkeypatch.setattr(module, 'SOURCES', sources)
    return script


def load():
    build.open_library(build.library_path(), toolchain.recipe)


def load_cuda(*codes):
    build.open_library(build.cuda_library_path(codes), lambda: nvcc.recipe(codes))


def start():
    def in_its_own_group():
        os.setsid()
        load()

    process = multiprocessing.get_context('fork').Process(target=in_its_own_group)
    process.start()
    return process


def cached():
    return sorted(build.library_path().parent.iterdir())


def is_loaded(folder):
    return any(Path(path).is_relative_to(folder.resolve()) for path in torch.ops.loaded_libraries)


def remove_compilers(monkeypatch):
    monkeypatch.setenv('PATH', '')
    for name in ('CXX', 'CUDA_HOME', 'CUDA_PATH'):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(nvcc, 'USUAL_HOME', os.devnull)
    monkeypatch.setattr(nvcc, '_major', lambda: 12)  # for which pip has none


def test_a_build_leaves_one_library_which_loads_with_no_compiler(monkeypatch, tmp_path):
    load()
    load_cuda('sm_75', 'sm_90')
    libraries = [build.cuda_library_path(['sm_90']), build.library_path()]
    assert cached() == libraries and is_loaded(tmp_path / 'my cache')
    remove_compilers(monkeypatch)
    load()
    load_cuda('sm_90')
    assert build.describe()['compiler'] == 'none'
    with pytest.raises(BuildError, match='nvcc was not found'):
        load_cuda('sm_86', 'sm_90')


def test_a_missing_compiler_is_named(monkeypatch):
    remove_compilers(monkeypatch)
    with pytest.raises(BuildError, match=r'No C\+\+ compiler was found: install g\+\+'):
        load()
    monkeypatch.setenv('CXX', 'g++-99')
    with pytest.raises(BuildError, match=r'CXX names g\+\+-99'):
        load()


def test_mmcvs_headers_are_used_only_where_they_are(monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, 'mmcv_headers', lambda: tmp_path)
    with_mmcv = build.library_path()
    assert {'-DASAP_WITH_MMCV', str(tmp_path)} < set(toolchain.recipe().compiles[0])
    monkeypatch.setattr(toolchain, 'mmcv_headers', lambda: None)
    assert '-DASAP_WITH_MMCV' not in toolchain.recipe().compiles[0]
    assert build.library_path() != with_mmcv


def test_torch_says_where_its_headers_are(monkeypatch):
    monkeypatch.setattr('torch.utils.cpp_extension.include_paths', lambda: ['/conda/include'])
    assert '/conda/include' in toolchain.recipe().compiles[0]


def test_a_compilers_failure_is_one_line_and_a_log(monkeypatch):
    monkeypatch.setenv('BEFORE', 'echo "In file x"; echo "x.h:1: error: too old"; exit 1')
    with pytest.raises(
        BuildError, match=r'could not compile the ops: see .*log, or set CXX'
    ) as caught:
        load()
    assert '\n' not in str(caught.value)
    log = re.search('see (.*log)', str(caught.value))[1]
    assert 'In file x\nx.h:1: error: too old' in Path(log).read_text()


@pytest.mark.parametrize(
    ('owner', 'name', 'value'),
    [
        (torch, '__version__', type(torch.__version__)('9.0.0')),
        (torch.version, 'git_version', 'a nightly'),
        (torch.version, 'cuda', '99.0'),
    ],
)
def test_another_torch_gets_its_own_libraries(monkeypatch, owner, name, value):
    load()
    load_cuda('sm_90')
    monkeypatch.setattr(owner, name, value)
    load()
    load_cuda('sm_90')
    assert len(cached()) == 4


@pytest.mark.parametrize(
    ('source', 'stale'),
    [
        ('core/box.h', [True, True]),
        ('binding/op.h', [True, True]),
        ('binding/any_device/nms.h', [True, True]),
        ('binding/cpu_only/a_new_op.h', [True, False]),
        ('binding/cpu.cpp', [True, False]),
        ('cpu/nms.cpp', [True, False]),
        ('binding/cuda.cpp', [False, True]),
        ('cuda/hard.cuh', [False, True]),
    ],
)
def test_a_changed_source_makes_its_libraries_stale(source, stale):
    before = build.library_path(), build.cuda_library_path(['sm_90'])
    (toolchain.SOURCES / source).write_text('')
    assert [
        before[0] != build.library_path(),
        before[1] != build.cuda_library_path(['sm_90']),
    ] == stale


@pytest.mark.parametrize('output', ['0.o', 'ops.so'])
def test_a_killed_build_is_never_loaded(monkeypatch, output, empty_library):
    monkeypatch.setenv('HALFWAY', f'case $out in */{output}) kill -9 0;; esac')
    process = start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert not build.library_path().exists()

    monkeypatch.delenv('HALFWAY')
    load()
    assert build.library_path().read_bytes().startswith(empty_library.read_bytes())


def test_a_users_own_files_in_the_cache_stay():
    notes = build.library_path().parent / 'build-release/notes.txt'
    notes.parent.mkdir(parents=True)
    notes.write_text('mine')
    os.utime(notes.parent, (0, 0))
    load()
    assert notes.read_text() == 'mine'


def test_ranks_that_start_together_all_load_it(monkeypatch, compiler, empty_library):
    # Each waits, with its library half written, until all four have come that far.
    all_link = 'test $(grep -c ops.so "$0.calls") = 4'
    wait = f'for i in $(seq 600); do {all_link} && break; sleep 0.05; done'
    monkeypatch.setenv('HALFWAY', f'case $out in *.so) {wait};; esac')
    processes = [start() for _ in range(4)]
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert Path(f'{compiler}.calls').read_text().count('ops.so') == 4
    (library,) = cached()
    assert library.read_bytes().startswith(empty_library.read_bytes())


def test_a_cache_that_cannot_be_written_costs_a_warning(monkeypatch, tmp_path, caplog):
    (tmp_path / 'my cache').touch()  # unlike a read-only folder, this stops root too
    monkeypatch.setenv('MMDET_ASAP_CACHE', str(tmp_path / 'my cache/ops'))
    load()
    assert is_loaded(tmp_path / 'my temp') and not list((tmp_path / 'my temp').iterdir())
    assert 'directory), so each run compiles the ops again: set MMDET_ASAP_CACHE' in caplog.text


def test_a_full_cache_costs_a_warning(monkeypatch, tmp_path, caplog):
    def full(handle):
        raise OSError(errno.ENOSPC, 'No space left on device')

    monkeypatch.setattr(os, 'fsync', full)
    load()
    assert is_loaded(tmp_path / 'my temp') and cached() == []
    assert '(No space left on device), so each run compiles the ops again' in caplog.text


def test_a_full_disk_is_named_and_left_clean(monkeypatch, tmp_path):
    monkeypatch.setenv('HALFWAY', 'exit 1')
    full = shutil.disk_usage(tmp_path)._replace(free=4096)
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: full)
    with pytest.raises(BuildError, match='No space left on device.*set TMPDIR'):
        load()
    assert list((tmp_path / 'my temp').iterdir()) == []


@pytest.mark.parametrize(
    'damage',
    [
        lambda whole: whole[: len(whole) // 2],
        lambda whole: b'',
        lambda whole: whole[:5000] + b'?' + whole[5001:],
    ],
)
@pytest.mark.parametrize('kind', ['cpu', 'cuda'])
def test_a_damaged_library_is_rebuilt(monkeypatch, damage, kind):
    monkeypatch.setattr(build, '_open', lambda library: None)  # cutting a loaded one would crash
    opened = load if kind == 'cpu' else lambda: load_cuda('sm_90')
    opened()
    (library,) = cached()
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    opened()
    assert library.read_bytes() == whole


def test_a_library_that_does_not_load_is_named(compiler):
    Path(f'{compiler}.so').write_text('not a library')
    with pytest.raises(BuildError, match=f'do not load .*delete {build.library_path()}'):
        load()


@pytest.mark.parametrize(
    ('listed', 'codes'),
    [
        ('', ['sm_120', 'sm_86']),
        ('Pascal;Turing', ['sm_120', 'sm_86']),
        ('7.5;9.0a', ['sm_75', 'sm_90']),
        ('5.2 6.1 10.0+PTX', ['compute_100', 'sm_100', 'sm_61']),
    ],
)
def test_architectures_are_the_listed_ones_or_the_cards(monkeypatch, listed, codes):
    monkeypatch.setenv('TORCH_CUDA_ARCH_LIST', listed)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 3)
    monkeypatch.setattr(torch.cuda, 'get_device_capability', [(8, 6), (12, 0), (8, 6)].__getitem__)
    assert nvcc.architectures() == codes


def test_with_no_card_the_list_is_asked_for(monkeypatch):
    monkeypatch.delenv('TORCH_CUDA_ARCH_LIST', raising=False)
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 0)
    with pytest.raises(BuildError, match='set TORCH_CUDA_ARCH_LIST'):
        nvcc.architectures()
