import subprocess
from pathlib import Path

from mmdet_asap.ops.runtime import build

KERNELS = sorted(build.SOURCES.glob('cpu/*.cpp'))


def digests(folder, compiler, flags, emulator=()):
    """Compiles and runs fuzz.cpp, and returns each kernel's digest."""
    program = folder / 'fuzz'
    sources = [Path(__file__).with_name('fuzz.cpp'), *KERNELS]
    subprocess.run([*compiler, *flags, f'-I{build.SOURCES}', *sources, '-o', program], check=True)
    done = subprocess.run([*emulator, program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return dict(line.split() for line in done.stdout.splitlines())
