"""A pytest plugin that runs the tests with a `device` on the CUDA kernels, real or emulated.

Each call of an op is also made on the CPU, and must give the same bits.
"""

import functools
import gc
import re
import zlib

import pytest
import torch

from mmdet_asap.ops.runtime import build, cuda, dispatch
from mmdet_asap.ops.runtime.self_check import cuda_ops, identical, moved
from tests.cuda import emulation

# Their references take a minute under the sanitizer. test_kernels.py covers their sizes.
LARGE = ['thousands_of_boxes', 'of_12000_candidates', 'no_hidden_cap']


def pytest_ignore_collect(collection_path):
    """The other files may import mmdet, which is slow or missing."""
    if collection_path.match('test_*.py'):
        return not re.search(r'def test_\w+\([^)]*\bdevice\b', collection_path.read_text()) or None


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each collection walks all of torch, and copies a forked test's pages
    items[:] = filter(is_wanted, items)


def is_wanted(item):
    params = item.callspec.params if hasattr(item, 'callspec') else {}
    if not emulation.LIBRARY:
        return params.get('device') == 'cuda'
    cheap = params.get('seed', 0) < 20 and not any(name in item.name for name in LARGE)
    return params.get('device') == 'cpu' and cheap


def compared(name, *arguments):
    found = getattr(torch.ops.mmdet_asap_cuda, name)(*arguments)
    expected = getattr(torch.ops.mmdet_asap, name)(*moved(arguments, torch.device('cpu')))
    assert identical(found, expected), f'{name} differs from the CPU op'
    return found


@pytest.fixture(autouse=True)
def against_cpu(request, monkeypatch):
    build.load()
    if emulation.LIBRARY:
        seed = zlib.crc32(request.node.name.encode()) >> 8
        emulation.configure(seed, multiprocessors=1 + seed % 3)
    else:
        cuda.load()  # kernels that would fail their check are tested all the same
    for name in cuda_ops():
        monkeypatch.setitem(dispatch._ops, name, functools.partial(compared, name))
