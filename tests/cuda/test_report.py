"""`mmdet-asap kernels`. Where a test needs a GPU, the CPU and its ops stand for one."""

import sys

import pytest
import torch

from mmdet_asap.cli.main import main
from mmdet_asap.measure.kernels import run, workloads
from mmdet_asap.measure.nms import peers
from mmdet_asap.ops.runtime import cuda, self_check
from tests import runs

CPU = torch.device('cpu')
TINY = {'tiny': workloads.Head((64, 96), [8, 16], [2], 100, 10)}
WITH_TORCH_ALONE = """
import runpy, sys
others = 'mmcv mmdet mmengine torchvision matplotlib rich scipy cv2 pytest'.split()
from mmdet_asap.ops.runtime import build
build.load()  # the cached library depends on whether mmcv is there
sys.modules.update(dict.fromkeys(others))
from mmdet_asap.measure.kernels import workloads
workloads.RPNS.clear()
workloads.RETINANET = workloads.RETINANET._replace(shape=(64, 96))
runpy.run_module('tests.cuda.benchmark', run_name='__main__')
"""


def rows(text):
    """Each row of the tables, by its first cell."""
    lines = [line.strip('|').split('|') for line in text.splitlines() if line.startswith('|')]
    return {first.strip(): [cell.strip() for cell in rest] for first, *rest in lines}


@pytest.fixture
def report(monkeypatch, tmp_path):
    """Runs the command as on a GPU, where the given ops have these obstacles."""

    class OnAGpu(run.Run):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.has_gpu = True

    def write(**obstacles):
        monkeypatch.setattr(cuda, 'why_no_twin', lambda name, _: obstacles.get(name))
        flags = ['--device', 'cpu', '--seconds', '0', '--boxes', '50', '--out', str(write.path)]
        if obstacles:
            with pytest.raises(SystemExit, match='^1$'):
                main(['kernels', *flags])
        else:
            main(['kernels', *flags])
        return write.path.read_text()

    write.path = tmp_path / 'report.md'
    monkeypatch.setattr(run, 'Run', OnAGpu)
    monkeypatch.setattr(workloads, 'RPNS', TINY)
    monkeypatch.setattr(workloads, 'RETINANET', TINY['tiny']._replace(classes=3))
    monkeypatch.setattr('mmdet_asap.measure.timing.TURN', 1e-4)
    return write


def test_stocks_steps_give_rpn_heads_proposals_and_so_do_ours():
    heads = pytest.importorskip('mmdet.models.dense_heads')
    from mmengine import ConfigDict, DefaultScope

    workload = workloads.anchor_head('', workloads.RPNS['FPN'])
    shape, strides, *_ = workloads.RPNS['FPN']
    anchors = dict(type='AnchorGenerator', scales=[8], ratios=[0.5, 1, 2], strides=strides)
    nms = dict(type='nms', iou_threshold=0.7)
    cfg = ConfigDict(nms_pre=1000, max_per_img=1000, min_bbox_size=0, nms=nms)
    with DefaultScope.overwrite_default_scope('mmdet'):
        head = heads.RPNHead(in_channels=1, feat_channels=1, anchor_generator=anchors)
    metas = [dict(img_shape=shape)]
    (expected,) = head.predict_by_feat(*workload.inputs, batch_img_metas=metas, cfg=cfg)

    stock = workload.stock(peers.batched_nms(CPU)['mmcv'], *workload.inputs)
    for boxes in stock[0], workload.ours(*workload.inputs).boxes[0]:
        torch.testing.assert_close(boxes, expected.bboxes, rtol=0, atol=1e-2)


@pytest.mark.parametrize('kind', ['dense', 'box'])
def test_stocks_steps_and_ours_give_the_same_detections(kind):
    head = workloads.RETINANET._replace(shape=(256, 320))
    workload = workloads.anchor_head('', head) if kind == 'dense' else workloads.box_head()
    ours = workload.ours(*workload.inputs)
    for peer in peers.batched_nms(CPU).values() or pytest.skip('no peer'):
        boxes, scores = workload.stock(peer, *workload.inputs)
        assert ours.counts.item() == len(boxes) > 8
        torch.testing.assert_close(ours.boxes[0, : len(boxes)], boxes, rtol=0, atol=1e-2)
        torch.testing.assert_close(ours.scores[0, : len(boxes)], scores)


def test_every_declared_op_is_checked_and_timed(report, monkeypatch):
    pytest.importorskip('mmcv.ops', exc_type=ImportError)
    case = dict(logits=torch.ones(1, 1, 1, 3), windows=torch.tensor([[3, 1, -1, 3, 1]]))
    monkeypatch.setitem(self_check.CASES, 'maxpool', lambda: [case])
    text = report()
    table = rows(text)
    assert "Every result is the CPU op's" in text and '- mmcv: ' in text
    for name in ['maxpool', *self_check.cuda_ops()]:
        assert table[name][0] == 'same' and float(table[name][2]) > 0
    assert table['Workload'][:4] == ['Result', 'CPU op', 'Kernel', 'mmcv']
    _, kernel, *stock, ratio = map(float, table['proposals, tiny, gamma 0.3'][1:])
    assert ratio == pytest.approx(min(stock) / kernel, rel=0.1, abs=0.06)


def test_an_op_without_its_kernel_fails_and_is_not_timed(report):
    text = report(nms='It differs.')
    table = rows(text)
    assert 'FAILED: nms.' in text and 'It differs.' in text and table['select'][0] == 'same'
    assert table['nms'] == ['FAILED', '', ''] and table['batched_nms, 50 boxes'][0] == 'no kernel'


@pytest.mark.parametrize('fault', ['disagrees with the CPU op', 'illegal address'])
def test_a_fault_at_full_size_is_reported(report, monkeypatch, fault):
    def ours(*inputs, nms_cfg):
        if fault == 'illegal address':
            raise RuntimeError(f'{fault}\nand a stack')
        return [torch.rand(4)]

    monkeypatch.setattr(workloads.ops, 'batched_nms', ours)
    text = report(unused='')
    assert 'FAILED: batched_nms, 50 boxes.' in text and fault in text and 'stack' not in text


def test_after_a_crash_the_report_says_where(report, monkeypatch):
    monkeypatch.setattr(workloads.ops, 'batched_nms', lambda *_, **__: sys.exit(9))
    with pytest.raises(SystemExit, match='9'):
        report()
    text = report.path.read_text()
    assert 'UNFINISHED: it stopped at batched_nms, 50 boxes' in text and 'select' in rows(text)


def test_it_names_no_folder_and_a_cause_stays_text(report, monkeypatch):
    monkeypatch.setenv('HOME', '/home/Ada Byron')
    monkeypatch.setenv('CUDA_HOME', '/opt/Lord Byron/')
    cause = (
        '/opt/Lord Byron/bin/nvcc could not compile (/srv/byron/nms.cu(12): error: <b>): '
        'see /home/Ada Byron/x.log, or clear /home/Ada Byron'
    )
    text = report(nms=cause)
    assert r'nvcc could not compile (nms.cu(12): error: \<b\>): see x.log, or' in text
    assert 'byron' not in text.lower() and '/' not in text


def test_it_runs_with_torch_alone(tmp_path):
    flags = ['--device', 'cpu', '--seconds', '0', '--boxes', '9', '--out', tmp_path / 'a/b.md']
    printed, text = runs.run(sys.executable, '-c', WITH_TORCH_ALONE, *flags), flags[-1].read_text()
    assert text in printed and 'No kernel was checked' in text and 'Neither mmcv nor' in text
    assert rows(text)['Workload'] == ['CPU op']


@pytest.mark.parametrize(
    ('flags', 'cure'),
    [
        (['--device', 'cuda:99'], 'Give --device cpu'),
        (['--boxes', '0'], 'give sizes from 1'),
        (['--boxes', '1000000'], 'give sizes from 1'),
        (['--seconds', 'nan'], 'give 0 to 60'),
        (['--device', 'cpu', '--out', '.'], 'not a regular file'),
    ],
)
def test_a_bad_flag_is_refused(capsys, flags, cure):
    assert cure in runs.refusal(capsys, 'kernels', *flags)
