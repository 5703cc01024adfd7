"""Builds and runs the fuzzers, which check the CPU kernels without torch."""

import platform
import subprocess
from pathlib import Path

from mmdet_asap.ops.runtime import build, toolchain

SETS = list(toolchain.INSTRUCTION_SETS) if platform.machine() == 'x86_64' else ['portable']
NATIVE = SETS.index(toolchain.instruction_set())
KERNELS = sorted(build.SOURCES.glob('cpu/*.cpp'))
_POOLING = [path for path in KERNELS if path.stem.startswith('roi_')]
_MASKS = [path for path in KERNELS if 'mask' in path.stem]
_LAYERS = [
    path for path in KERNELS if path.stem in ('winograd', 'quantize', 'deformable_attention')
]
# For each fuzzer, the kernels that it links with, and the number of digests that it prints.
FUZZERS = {
    'fuzz': ([path for path in KERNELS if path not in _POOLING + _MASKS + _LAYERS], 9),
    'fuzz_roi_align': (_POOLING, 1),
    'fuzz_masks': (_MASKS, 5),
    'fuzz_layers': (_LAYERS, 3),
}


def digests(fuzzer, folder, compiler, flags, emulator=()):
    """Compiles and runs a fuzzer, and returns a digest of each op's results."""
    program, (kernels, count) = folder / fuzzer, FUZZERS[fuzzer]
    sources = [Path(__file__).with_name(f'{fuzzer}.cpp'), *kernels]
    objects = [folder / f'{source.stem}.o' for source in sources]
    for source, built in zip(sources, objects, strict=True):  # one by one, so that ccache can help
        command = [*compiler, *flags, f'-I{build.SOURCES}', '-c', source, '-o', built]
        subprocess.run(command, check=True)
    subprocess.run([*compiler, *flags, *objects, '-o', program], check=True)
    done = subprocess.run([*emulator, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = dict(line.split() for line in done.stdout.splitlines())
    assert len(found) == count
    return found
