"""Run by `make test-aarch64`, as it needs Debian's g++-aarch64-linux-gnu and qemu-user."""

import pytest

from mmdet_asap.ops.runtime import toolchain
from tests.kernels.fuzzing import FUZZERS, digests


@pytest.mark.parametrize('fuzzer', FUZZERS)
def test_arm_gives_the_bits_that_this_machine_gives(fuzzer, tmp_path):
    flags = [*toolchain.kernel_flags('portable'), '-static']
    on_arm = digests(fuzzer, tmp_path, ['aarch64-linux-gnu-g++'], flags, ['qemu-aarch64'])
    assert on_arm == digests(fuzzer, tmp_path, toolchain.compiler(), toolchain.kernel_flags())
