"""Fused layers stay right when oneDNN has dropped a kernel whose descriptor torch still holds."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from mmdet_asap.hosts.layers import pack
from mmdet_asap.hosts.mmdet.layers import MMDetLayers


def outlive_the_kernels():
    layers = [layer for n in (32, 48) for layer in (nn.Conv2d(n, n + 16, 3, padding=1), nn.ReLU())]
    part, x = nn.Sequential(*layers).eval().requires_grad_(False), torch.randn(1, 32, 64, 64)
    expected = part(x)
    pack('backbone', part, MMDetLayers, 'fp32')
    run = torch.no_grad()(part.forward)
    with ThreadPoolExecutor(1) as pool:  # the first descriptors are freed with their thread
        pool.submit(run, x).result()
    for _ in range(3):
        torch.testing.assert_close(run(x), expected, atol=1e-4, rtol=1e-4)
        for width in range(1100):  # more kernels than oneDNN keeps
            torch.ones(2, width + 2).to_mkldnn().relu()


@pytest.mark.skipif(torch.__version__ >= '2.4', reason='its oneDNN copies what it keeps')
@pytest.mark.parametrize('capacity', ['1', '1024'])
def test_maps_stay_right(capacity):
    """torch reads the variable once, so each case needs a process."""
    environment = {**os.environ, 'LRU_CACHE_CAPACITY': capacity, 'MALLOC_PERTURB_': '165'}
    command = sys.executable, '-c', f'import {__name__} as t; t.outlive_the_kernels()'
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
