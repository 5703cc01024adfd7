from mmdet_asap.ops.runtime import toolchain
from tests.kernels.fuzzing import digests


def test_no_kernel_reads_out_of_bounds_leaks_or_is_undefined(tmp_path):
    sanitizers = ['-fsanitize=address,undefined,float-cast-overflow', '-fno-sanitize-recover=all']
    flags = [*toolchain.kernel_flags(), '-O1', '-g1', *sanitizers]
    assert len(digests(tmp_path, toolchain.compiler(), flags)) == 8
