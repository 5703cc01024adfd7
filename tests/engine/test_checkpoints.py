import functools
import http.server
import os
import pickle
import threading
from fractions import Fraction

import numpy as np
import pytest
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.utils import digit_version

from mmdet_asap.engine import checkpoints
from mmdet_asap.errors import InputError
from tests.runs import cut

restricted = pytest.mark.skipif(
    digit_version(torch.__version__)[:2] < (2, 6), reason='this torch opens any pickle'
)


class Call:
    """Pickles as a call."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The URL of tmp_path, with an empty download cache."""
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'torch'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(('127.0.0.1', 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield f'http://127.0.0.1:{httpd.server_port}'
        httpd.shutdown()


def test_a_training_log_opens(tmp_path):
    log = HistoryBuffer([1.0, 3.0], [1, 1])
    torch.save({'log': log, 'best': np.float32(0.5), 'count': np.int64(3)}, tmp_path / 'a.pth')
    checkpoint = checkpoints.read_checkpoint(tmp_path / 'a.pth')
    assert (checkpoint['log'].statistics('mean'), checkpoint['best']) == (2, 0.5)


@pytest.mark.parametrize(
    'array',
    [
        np.unique(['cat', 'dog', '']),
        np.array([b'cat']),
        np.array(['cat'], object),
        np.array(['2020-01-01'], 'datetime64[D]'),
        np.ones(2, [('id', 'i4'), ('name', 'U3')]),
        np.ones(0),
        *(np.ones(2, code) for code in '?bhHIQeF'),
    ],
    ids=lambda array: f'{array.dtype}{array.shape}',
)
def test_plain_numpy_data_opens(tmp_path, array):
    torch.save({'array': array, 'scalars': list(array)}, tmp_path / 'a.pth')
    checkpoint = checkpoints.read_checkpoint(tmp_path / 'a.pth')
    assert checkpoint['array'].dtype == array.dtype
    assert checkpoint['array'].tolist() == array.tolist()
    assert checkpoint['scalars'] == list(array)


@restricted
@pytest.mark.filterwarnings('ignore:Detected pickle protocol')
def test_a_later_pickle_protocol_is_not_called_damage(tmp_path):
    torch.save({'state_dict': {}}, tmp_path / 'a.pth', pickle_protocol=4)
    with pytest.raises(InputError, match='pickle_protocol'):
        checkpoints.read_checkpoint(tmp_path / 'a.pth')


def test_changed_bytes_are_not_taken_for_weights(tmp_path):
    path, weight = tmp_path / 'a.pth', torch.full([64], 7, dtype=torch.uint8)
    torch.save({'weight': weight}, path)
    path.write_bytes(path.read_bytes().replace(b'\7' * 64, bytes(64)))
    with pytest.raises(InputError, match='a.pth is damaged'):
        checkpoints.read_checkpoint(path)


@restricted
@pytest.mark.parametrize(
    ('content', 'named'),
    [
        (Call(print, 'ran'), 'print'),
        (Call(os.getcwd), 'getcwd'),
        (Fraction(1, 3), 'Fraction'),
        (Call(getattr, HistoryBuffer, '__init__'), '__init__'),
    ],
)
def test_code_is_refused_from_a_file_and_from_a_url(tmp_path, server, monkeypatch, content, named):
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    torch.save({'state_dict': {}, 'meta': content}, tmp_path / 'a.pth')
    checkpoints.use_safe_loaders()
    for source in (str(tmp_path / 'a.pth'), f'{server}/a.pth'):
        with pytest.raises(InputError, match=f'{named}.*could run code'):
            CheckpointLoader.load_checkpoint(source)


def test_a_url_is_downloaded_once_and_told_from_its_namesakes(tmp_path, server):
    for run in 'ab':
        (tmp_path / run).mkdir()
        torch.save({'run': run}, tmp_path / run / 'latest.pth')
        assert checkpoints.read_checkpoint(f'{server}/{run}/latest.pth') == {'run': run}
    (tmp_path / 'a/latest.pth').unlink()
    assert checkpoints.read_checkpoint(f'{server}/a/latest.pth') == {'run': 'a'}
    with pytest.raises(InputError, match='Cannot download.*404'):
        checkpoints.read_checkpoint(f'{server}/c/latest.pth')


def test_a_download_that_is_cut_short_is_not_kept(tmp_path, server, monkeypatch):
    torch.save({'run': 'a'}, tmp_path / 'a.pth')
    with monkeypatch.context() as patch:
        handler = http.server.SimpleHTTPRequestHandler
        patch.setattr(handler, 'copyfile', lambda _, source, out: out.write(source.read(100)))
        with pytest.raises(InputError, match='Cannot download'):
            checkpoints.read_checkpoint(f'{server}/a.pth')
    assert checkpoints.read_checkpoint(f'{server}/a.pth') == {'run': 'a'}


@pytest.mark.parametrize('zipped', [True, False])
def test_a_cut_file_in_the_cache_is_downloaded_again(tmp_path, server, zipped):
    torch.save(
        {'weight': torch.ones(500)}, tmp_path / 'a.pth', _use_new_zipfile_serialization=zipped
    )
    cut(checkpoints.fetch_checkpoint(f'{server}/a.pth'))
    assert checkpoints.read_checkpoint(f'{server}/a.pth')['weight'].sum() == 500


def test_backbone_aliases_need_no_torchvision(monkeypatch):
    monkeypatch.setattr(checkpoints, '_download', lambda url: url)
    assert checkpoints.fetch_checkpoint('torchvision://resnet50').endswith('/resnet50-0676ba61.pth')
    assert 'resnet50_msra' in checkpoints.fetch_checkpoint('open-mmlab://detectron2/resnet50_caffe')
    assert 'resnet50' in checkpoints.fetch_checkpoint('mmcls://resnet50')
    with pytest.raises(InputError, match='not a known checkpoint'):
        checkpoints.fetch_checkpoint('torchvision://resnet51')


@pytest.mark.parametrize('content', [b'', b'<html>', b'PK\x03\x04cut', pickle.dumps([1], 2)])
def test_another_kind_of_file_is_named(tmp_path, content):
    (tmp_path / 'a.pth').write_bytes(content)
    with pytest.raises(InputError, match='a.pth is not a torch checkpoint'):
        checkpoints.read_checkpoint(tmp_path / 'a.pth')


@pytest.mark.parametrize('content', [[1], {'state_dict': None}])
def test_a_checkpoint_without_weights_is_named(tmp_path, content):
    torch.save(content, tmp_path / 'a.pth')
    with pytest.raises(InputError, match='holds no state_dict'):
        checkpoints.read_checkpoint(tmp_path / 'a.pth')


def test_weights_may_be_bare_prefixed_or_spare(tmp_path):
    source, model = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3)
    state = {f'module.{key}': value for key, value in source.state_dict().items()}
    torch.save({**state, 'spare': torch.ones(1)}, tmp_path / 'a.pth')
    checkpoints.load_weights(model, tmp_path / 'a.pth')
    assert torch.equal(model.weight, source.weight)


@pytest.mark.parametrize(
    ('source', 'fault'),
    [
        (torch.nn.Linear(2, 4), 'size mismatch for weight'),
        (torch.nn.Linear(2, 3, bias=False), 'bias is missing'),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, source, fault):
    torch.save({'state_dict': source.state_dict()}, tmp_path / 'a.pth')
    with pytest.raises(InputError, match=fault):
        checkpoints.load_weights(torch.nn.Linear(2, 3), tmp_path / 'a.pth')
