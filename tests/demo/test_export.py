import pytest
import torch

from mmdet_asap.demo.export import export
from mmdet_asap.errors import InputError


def test_export_loses_neither_its_source_nor_a_large_value(tmp_path):
    source, target = tmp_path / 'in.pth', tmp_path / 'out.pth'
    weights = {'variance': torch.tensor([1e6]), 'weight': torch.ones(1)}
    torch.save({'state_dict': weights}, source)
    with pytest.raises(InputError, match='names no classes'):
        export(source, target)
    torch.save({'state_dict': weights, 'meta': {'dataset_meta': {}}}, source)
    with pytest.raises(InputError, match='is also an input'):
        export(source, f'{source}/')
    export(source, target)
    shrunk = torch.load(target, weights_only=True)['state_dict']
    assert (shrunk['variance'].item(), shrunk['weight'].dtype) == (1e6, torch.float16)
