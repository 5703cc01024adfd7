import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from mmdet_asap.ops import nms, paste_masks, roi_align, rpn_proposals, soft_nms
from mmdet_asap.ops.layers import checksum
from mmdet_asap.ops.runtime import build, toolchain
from tests.kernels.fuzzing import KERNELS, NATIVE, SETS
from tests.ops import inputs

PROPERTIES = [
    'tests/ops/test_attention.py',
    'tests/ops/test_checksum.py::test_it_equals_the_reference',
    'tests/ops/test_layers.py',
    'tests/ops/test_proposals.py',
    'tests/ops/test_resize_masks.py::test_it_equals_two_resizes_and_pycocotools',
    'tests/ops/test_resize_masks.py::test_each_pixel_goes_to_the_strongest_claim',
    'tests/ops/test_resize_masks.py::test_bits_give_areas_sums_and_overlaps',
    'tests/ops/test_selection.py',
    'tests/ops/test_greedy.py::test_nms_at_every_edge_size',
    'tests/models/test_rpn_head.py::test_the_exact_head_equals_stock',
]


def digest():
    """Every bit of the results on seeded input."""
    result = hashlib.sha256()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        arguments, options = inputs.rpn_case(seed, 'cpu')
        crowd = inputs.boxes(rng, 600, inputs.BOX_KINDS[seed % 8]), inputs.scores(rng, 600)
        decayed = soft_nms(*crowd, method=('linear', 'gaussian')[seed // 20])
        for tensor in (*rpn_proposals(*arguments, **options), *nms(*crowd, 0.5), *decayed):
            result.update(tensor.numpy().tobytes())
    maps = torch.from_numpy(rng.random((1, 35, 40, 50), 'f'))
    boxes = inputs.boxes(rng, 35, 'scattered') / 4
    rois = torch.nn.functional.pad(boxes, (1, 0))
    for own in (maps, maps.half(), maps.bfloat16().to(memory_format=torch.channels_last)):
        for tensor in (roi_align(own, rois, 4), paste_masks(own[0], boxes, (150, 201))):
            assert tensor.any()
            result.update(tensor.numpy().tobytes())
    result.update(str(checksum([maps, maps.half(), boxes])).encode())
    return result.hexdigest()


def share_objects(folder):
    """Runs each compiler command once. The binding's is the slowest, and the same for every set."""
    compile_one = toolchain.run

    def run(command, output, recipe):
        kept = Path(folder, hashlib.sha256(repr(command).encode()).hexdigest())
        if not kept.exists():
            compile_one(command, kept, recipe)
        shutil.copy(kept, output)

    toolchain.run = run


@pytest.fixture(scope='module')
def objects(tmp_path_factory):
    return str(tmp_path_factory.mktemp('objects'))


@pytest.mark.parametrize('name', SETS[:NATIVE])
def test_a_lower_set_passes_the_property_tests_with_identical_results(name, objects):
    script = (
        'from tests.kernels.test_instruction_sets import *\n'
        f'share_objects({objects!r})\n'
        'print(toolchain.instruction_set(), digest())\n'
        'sys.exit(pytest.main(["-q", "-k", "not (cuda or emulat or opcheck)", *PROPERTIES]))'
    )
    done = subprocess.run(
        [sys.executable, '-c', script],
        cwd=Path(__file__).parents[2],
        env={**os.environ, 'ATEN_CPU_CAPABILITY': name.replace('portable', 'default')},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split()[:2] == [name, digest()]


@pytest.mark.parametrize('name', SETS[NATIVE + 1 :])
def test_a_higher_set_compiles(name):
    flags = [*toolchain.kernel_flags(name), '-fsyntax-only', f'-I{build.SOURCES}']
    assert subprocess.run([*toolchain.compiler(), *flags, *KERNELS]).returncode == 0
