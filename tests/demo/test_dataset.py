import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from mmdet_asap import demo
from mmdet_asap.demo import dataset
from mmdet_asap.demo.scenes import CLASSES, draw_scene
from mmdet_asap.errors import InputError

REAL_SPLITS = dataset.SPLITS


@pytest.fixture(autouse=True)
def few_scenes(monkeypatch):
    monkeypatch.setattr(dataset, 'SPLITS', {'train': range(7, 10), 'val': range(1, 3)})


def test_splits_share_no_scene():
    assert not set(REAL_SPLITS['train']) & set(REAL_SPLITS['val'])


@pytest.mark.parametrize('split', ['train', 'val'])
def test_files_hold_the_scenes(tmp_path, split):
    root = dataset.ensure_scenes(tmp_path)
    coco = COCO(root / 'annotations' / f'instances_{split}2017.json')
    assert list(coco.imgs) == list(dataset.SPLITS[split])
    for seed, image in coco.imgs.items():
        pixels, shapes = draw_scene(seed)
        assert np.array_equal(Image.open(root / f'{split}2017' / image['file_name']), pixels)
        stored = [(coco.cats[a['category_id']]['name'], *a['bbox']) for a in coco.imgToAnns[seed]]
        assert stored == [(CLASSES[s.label], s.x, s.y, s.width, s.height) for s in shapes]


def test_scenes_are_drawn_once_into_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv('MMDET_ASAP_CACHE', str(tmp_path / 'new'))
    root = demo.data_root()
    assert root == f'{tmp_path}/new/{dataset.FOLDER}/'
    monkeypatch.setattr(dataset, 'draw_scene', None)
    assert demo.data_root() == root


def test_ranks_that_start_together_both_get_the_whole_set(tmp_path, monkeypatch):
    both = threading.Barrier(2, timeout=30)
    write = dataset._write_split

    def in_step(split, *paths):
        if split == 'train':
            both.wait()
        write(split, *paths)

    monkeypatch.setattr(dataset, '_write_split', in_step)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(dataset.ensure_scenes, [tmp_path] * 2)
    assert list(tmp_path.iterdir()) == [first] == [second]
    assert len(list(first.glob('*/*'))) == 5 + 2


def test_an_interrupted_run_is_finished_by_the_next(tmp_path, monkeypatch):
    def interrupted(seed):
        if seed == 2:
            raise KeyboardInterrupt
        return draw_scene(seed)

    monkeypatch.setattr(dataset, 'draw_scene', interrupted)
    with pytest.raises(KeyboardInterrupt):
        dataset.ensure_scenes(tmp_path)
    monkeypatch.setattr(dataset, 'draw_scene', draw_scene)
    assert len(list(dataset.ensure_scenes(tmp_path).glob('*/*'))) == 5 + 2


def test_an_unwritable_cache_names_the_cure(tmp_path):
    (tmp_path / 'file').touch()
    with pytest.raises(InputError, match='MMDET_ASAP_CACHE'):
        dataset.ensure_scenes(tmp_path / 'file' / 'cache')


def test_missing_files_are_drawn_again_and_others_are_left(tmp_path):
    root = dataset.ensure_scenes(tmp_path)
    (root / 'val2017/mine.txt').write_text('mine')
    whole = {path: path.read_bytes() for path in root.glob('*/*')}
    (root / 'annotations/instances_val2017.json').unlink()
    (root / 'train2017/000007.png').unlink()
    dataset.ensure_scenes(tmp_path)
    assert {path: path.read_bytes() for path in root.glob('*/*')} == whole
