"""Run by `make test-aarch64`, as it needs Debian's g++-aarch64-linux-gnu and qemu-user."""

from mmdet_asap.ops.runtime import toolchain
from tests.kernels.fuzzing import digests


def test_arm_gives_the_bits_that_this_machine_gives(tmp_path):
    flags = [*toolchain.kernel_flags('portable'), '-static']
    on_arm = digests(tmp_path, ['aarch64-linux-gnu-g++'], flags, emulator=['qemu-aarch64'])
    assert on_arm == digests(tmp_path, toolchain.compiler(), toolchain.kernel_flags())
    assert len(on_arm) == 8
