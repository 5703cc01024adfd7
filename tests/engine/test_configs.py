import re
import shlex

import pytest

from mmdet_asap.engine.configs import load_config, sections
from mmdet_asap.errors import InputError

pytestmark = pytest.mark.usefixtures('scratch')


def test_data_root_moves_every_data_set_and_metric(tmp_path):
    root = tmp_path / 'data/coco/inner'  # Inside the old root, so moving twice would show.
    (root / 'val2017').mkdir(parents=True)
    (root / 'annotations').mkdir()
    (root / 'annotations/instances_val2017.json').touch()
    cfg = load_config('configs/greedy_faster_rcnn.py', data_root='data/coco/inner')
    for split in ('train', 'val', 'test'):
        assert cfg[f'{split}_dataloader'].dataset.data_root == str(root)
    assert cfg.test_dataloader.dataset.ann_file == 'annotations/instances_val2017.json'
    assert cfg.test_evaluator.ann_file == str(root / 'annotations/instances_val2017.json')


def test_data_root_reaches_wrapped_data_sets_and_yields_to_options():
    options = {'test_dataloader.dataset.data_root': 'mine'}
    cfg = load_config('greedy_faster_rcnn_voc.py', data_root='/voc', options=options, splits=())
    roots = [part['data_root'] for part in sections(cfg.train_dataloader) if 'data_root' in part]
    assert roots == ['/voc', '/voc']
    assert cfg.test_dataloader.dataset.data_root == 'mine'


def test_missing_coco_gives_commands_that_quote_the_folder(tmp_path):
    with pytest.raises(InputError, match='mmdet-asap demo') as error:
        load_config('greedy_faster_rcnn.py', data_root='my data; x')
    words = shlex.split(re.search('`(mkdir.*?)`', str(error.value))[1])
    assert words.count(str(tmp_path / 'my data; x')) == 3
    assert {'val2017.zip', 'annotations_trainval2017.zip'} < set(words)


def test_other_missing_data_is_not_taken_for_coco():
    with pytest.raises(InputError, match='VOC2007/ImageSets/Main/test.txt') as error:
        load_config('greedy_faster_rcnn_voc.py')
    assert 'curl' not in str(error.value)


@pytest.mark.parametrize(
    ('text', 'options', 'cause'),
    [
        ('model = dict(', {}, 'SyntaxError'),
        ("_base_ = 'nothing.py'", {}, 'nothing.py'),
        ("_base_ = __import__('mmdet_asap').config('x.py')", {}, 'Choose from.*retinanet.py'),
        ("custom_imports = dict(imports=['nothing'])", {}, "'nothing'.*PYTHONPATH"),
        ('seed = 1', {}, 'has no model'),
        ('model = dict(stages=[dict()])', {'model.stages.3.x': 1}, 'model.stages.3.x'),
        ('model = dict(depth=1)', {'model.depth.x': 1}, 'model.depth.x'),
        ('model = dict(); test_dataloader = dict(dataset=dict())', {}, 'nothing to replace'),
    ],
)
def test_a_faulty_config_is_named(tmp_path, text, options, cause):
    (tmp_path / 'mine.py').write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config('mine.py', options=options, data_root='data')


def test_a_config_reads_as_windows_saves_it(tmp_path):
    (tmp_path / 'base.py').write_bytes("model = dict(name='é')\r\n".encode('utf-8-sig'))
    (tmp_path / 'mine.py').write_bytes("_base_ = 'base.py'\r\n".encode('utf-8-sig'))
    assert load_config('mine.py').model == {'name': 'é'}
    (tmp_path / 'base.py').write_bytes("model = dict(name='é')".encode('utf-16'))
    with pytest.raises(InputError, match='_base_ of it, is not UTF-8'):
        load_config('mine.py')
