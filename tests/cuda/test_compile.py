"""The CUDA sources, through nvcc. None of this needs a GPU, or a torch that has CUDA."""

import re
import subprocess

import pytest

from mmdet_asap.ops.runtime import nvcc, toolchain
from mmdet_asap.ops.runtime.toolchain import SOURCES
from tests.cuda import emulation

pytestmark = pytest.mark.skipif(
    not nvcc.find(), reason='no nvcc: the CUDA sources are not compiled'
)


def succeeds(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize('source', sorted(SOURCES.glob('cuda/*.cu')), ids=lambda path: path.name)
def test_a_kernel_compiles_without_warnings_or_unsafe_instructions(source, tmp_path):
    strict = ['-Werror=all-warnings', '-Xcompiler=-Wall,-Wextra,-Werror']
    outputs = ['--keep', f'--keep-dir={tmp_path}', '-o', tmp_path / 'kernel.o']
    succeeds([*nvcc.compile_kernel(source, ['sm_75', 'sm_90']), *strict, *outputs])
    listings = [path.read_text() for path in tmp_path.glob('*.ptx')]
    assert len(listings) == 2
    for ptx in listings:
        assert not re.findall(r'\b(?:fma|mad)\.\S*f32|\.approx\S*|\.ftz\S*|div\.full', ptx)
        assert not re.findall(r'\b(?:add|sub|mul)\.f32', ptx)  # ptxas may fuse those without .rn
        assert 'ld.global.nc' not in ptx  # which would miss other blocks' writes


def test_the_binding_fits_torchs_cuda_headers(tmp_path, monkeypatch):
    """All ops use those through on_cuda.h, so one will do. The emulation compiles the rest."""
    one = [SOURCES / 'binding/any_device/select.h']
    monkeypatch.setattr(toolchain, 'op_bindings', lambda device: one)
    (tmp_path / 'torch').symlink_to(emulation.HERE / 'torch')
    flags = ['-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE', f'-I{tmp_path}', '-o', tmp_path / 'binding.o']
    strict = '-Xcompiler=-fsyntax-only,-Wall,-Wno-unused-function,-Werror'
    succeeds([*nvcc.compile_binding(), strict, *flags])
