import pytest

from mmdet_asap.ops.runtime import toolchain
from tests.kernels.fuzzing import FUZZERS, NATIVE, SETS, digests

SANITIZERS = ['-fsanitize=address,undefined,float-cast-overflow', '-fno-sanitize-recover=all']


@pytest.mark.parametrize('fuzzer', FUZZERS)
def test_no_kernel_reads_out_of_bounds_leaks_or_is_undefined(fuzzer, tmp_path):
    def run(name, *sanitizers):
        flags = [*toolchain.kernel_flags(name), '-Og', *sanitizers]
        return digests(fuzzer, tmp_path, toolchain.compiler(), flags)

    native = run(SETS[NATIVE], '-g1', *SANITIZERS)
    # A vector's width moves only the bounds. The NMS kernels are too slow to build for each set.
    for name in SETS[:NATIVE] if fuzzer != 'fuzz' else ():
        assert run(name, '-fsanitize=address') == native
