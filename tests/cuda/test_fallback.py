"""Tensors for which there is no kernel. No GPU is needed: fake tensors stand for CUDA's."""

import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from mmdet_asap.errors import InputError
from mmdet_asap.ops import nms, select
from mmdet_asap.ops.maxpool import maxpool
from mmdet_asap.ops.runtime import build, cuda, dispatch, nvcc, self_check

GPU = torch.device('cuda:0')
needs_fakes = pytest.mark.skipif(torch.__version__ < '2.4', reason='torch has no register_fake')


@pytest.fixture
def undecided(monkeypatch, tmp_path):
    """A CUDA torch, before the first CUDA call."""
    build.load()
    monkeypatch.setattr(cuda, '_library', None)
    monkeypatch.setattr(cuda, '_obstacles', {})
    monkeypatch.setattr(cuda, '_warned', set())
    monkeypatch.setattr(torch.version, 'cuda', '12.8')
    monkeypatch.setattr(torch.cuda, 'is_current_stream_capturing', lambda: False)
    monkeypatch.setenv('TORCH_CUDA_ARCH_LIST', '9.0')
    monkeypatch.setenv('MMDET_ASAP_CACHE', str(tmp_path))
    monkeypatch.setattr(nvcc, 'find', lambda: None)


def test_another_device_gets_the_cpus_result_back(lazy):
    boxes, scores = torch.tensor([[0.0, 0, 9, 9], [1, 1, 9, 9], [9, 9, 20, 20]]), torch.arange(3.0)
    dets, kept = nms(boxes.to(lazy), scores.to(lazy), 0.5)
    assert dets.device == kept.device == lazy and kept.tolist() == [2, 1]
    pooled = maxpool(scores.reshape(1, 1, 1, 3).to(lazy), torch.tensor([[3, 1, -1, 3, 1]]))
    assert pooled.device == lazy and pooled.cpu().isnan().flatten().tolist() == [True, True, False]
    with pytest.raises(InputError, match='scores has shape'):
        nms(boxes.to(lazy), scores[1:].to(lazy), 0.5)
    with pytest.raises(InputError, match='move them to one device'):
        nms(boxes, scores.to(lazy), 0.5)


def test_a_sparse_tensor_is_refused():
    with pytest.raises(InputError, match='pass a dense one'):
        nms(torch.ones(2, 4).to_sparse(), torch.ones(2), 0.5)


@needs_fakes
def test_without_nvcc_one_warning_says_how_to_get_the_kernels(undecided):
    with pytest.warns(RuntimeWarning) as caught, FakeTensorMode():
        for _ in range(2):
            results = dispatch._without_kernel(
                'select', [torch.empty(1, 2, 3, 4, device=GPU)], 5, 0
            )
    assert [result.device for result in results] == [GPU] * 3
    (warning,) = caught
    assert 'slower path. nvcc was not found: install the CUDA 12.8 toolkit' in str(warning.message)


def test_a_failed_build_is_one_warning_for_all_ops(undecided, monkeypatch):
    monkeypatch.setattr(nvcc, 'find', lambda: 'false')
    with pytest.warns(RuntimeWarning, match='compile the CUDA kernels: .*set CUDA_HOME') as caught:
        assert not cuda.has_kernel('nms', GPU) and not cuda.has_kernel('select', GPU)
    assert len(caught) == 1  # a second build would name another log


def test_setup_names_the_ops_that_are_turned_off(undecided, monkeypatch):
    monkeypatch.setattr(cuda, 'load', lambda: 'cuda.so')
    monkeypatch.setattr(cuda, '_enable', lambda name, _: 'It differs.' if name == 'nms' else None)
    for name, value in dict(is_available=True, current_device=0, get_device_name='T4').items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert cuda.status() == 'checked on T4, but for nms. It differs.'
    assert cuda.has_kernel('select', GPU)


def test_a_caller_can_ask_whether_its_input_would_be_copied(lazy):
    assert dispatch.lacks_kernel('select', torch.ones(1).to(lazy))
    assert not dispatch.lacks_kernel('select', torch.ones(1))


def test_a_failed_launch_is_a_warning_but_lack_of_memory_decides_nothing(undecided, monkeypatch):
    faults = [RuntimeError('no kernel image\nmore'), torch.cuda.OutOfMemoryError()]

    def check(name, device):
        raise faults.pop()

    monkeypatch.setattr(cuda, 'load', lambda: 'cuda.so')
    monkeypatch.setattr(self_check, 'agrees', check)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        cuda.has_kernel('nms', GPU)
    with pytest.warns(
        RuntimeWarning, match=r'nms does not run \(no kernel image more\): delete cuda.so'
    ):
        assert not cuda.has_kernel('nms', GPU)


def test_the_kernels_can_be_switched_off(undecided, monkeypatch):
    monkeypatch.setenv('MMDET_ASAP_CUDA', '0')
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        assert not cuda.has_kernel('nms', GPU)
    assert cuda.status().startswith('none. MMDET_ASAP_CUDA is 0')


def test_a_capture_neither_starts_the_check_nor_takes_the_cpu_op(undecided, monkeypatch):
    capturing = [True, False, True]
    monkeypatch.setattr(torch.cuda, 'is_current_stream_capturing', capturing.pop)
    with pytest.raises(InputError, match='call the op once before the capture'):
        cuda.has_kernel('nms', GPU)
    with pytest.warns(RuntimeWarning):
        cuda.has_kernel('nms', GPU)
    with pytest.raises(InputError, match='capture nms without its kernel. nvcc was not found'):
        cuda.has_kernel('nms', GPU)


@needs_fakes
def test_a_trace_does_not_start_the_check(undecided, monkeypatch):
    monkeypatch.setattr(dispatch, '_ops', {})
    monkeypatch.setattr(dispatch, '_keys', {})
    with FakeTensorMode():
        maps = torch.empty(1, 2, 3, 4, device=GPU)
        assert select([maps], 5).values.device == GPU
    assert not cuda._obstacles


@needs_fakes
def test_the_first_call_may_be_inside_torch_compile(monkeypatch):
    monkeypatch.setattr(dispatch, '_ops', {})
    monkeypatch.setattr(dispatch, '_keys', {})
    best = torch.compile(lambda maps: select([maps], 2).indices, backend='eager', fullgraph=True)
    assert best(torch.arange(6.0).reshape(1, 1, 2, 3)).tolist() == [[[5, 4]]]
