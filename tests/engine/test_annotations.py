"""The loops are mmengine's, around a model that answers from a table, so that each run is short."""

import copy
import json
import pickle
import re
import shutil

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.runner import Runner
from mmengine.structures import InstanceData
from PIL import Image

from mmdet_asap.cli.main import main
from mmdet_asap.engine.annotations import check_annotations, check_pictures, checked_dataset
from mmdet_asap.errors import InputError
from tests.coco.exports import DOUBTED, REFUSED, SAME, both, each, first, parent, shifted
from tests.rescoring.made_up import coco_ap, mean_ap, save, scenes
from tests.runs import DEMO, metrics, refusal

CLASSES = ('cat', 'dog', 'bird')
TRUTH, FOUND = scenes(range(1, 25), 4, [dict(id=i + 1, name=n) for i, n in enumerate(CLASSES)])


def pack(info):
    sample = DetDataSample(metainfo=dict(info, ori_shape=(200, 300)))
    return dict(inputs=0, data_samples=sample)


class Table(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

    def forward(self, inputs, data_samples, mode):
        if mode == 'loss':
            self.seen += [sample.instances for sample in data_samples]
            return dict(loss=self.weight.sum())
        for sample in data_samples:
            found = [entry for entry in FOUND if entry['image_id'] == int(sample.img_id)]
            boxes = torch.tensor([e['bbox'] for e in found], dtype=torch.float64).view(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            sample.pred_instances = InstanceData(
                bboxes=boxes,
                scores=torch.tensor([entry['score'] for entry in found]),
                labels=torch.tensor([entry['category_id'] - 1 for entry in found]).long(),
            )
        return data_samples


@pytest.fixture(scope='module')
def table_runner(tmp_path_factory):
    """Building a Runner takes longer than these runs, so they get copies of one."""
    cfg = Config(dict(model=None))
    return Runner(Table(), str(tmp_path_factory.mktemp('work')), default_scope='mmdet', cfg=cfg)


class Runs:
    def __init__(self, runner, folder, monkeypatch):
        self.runner, self.folder, self.warnings = runner, folder, []
        monkeypatch.setattr(type(runner.logger), 'warning', lambda _, m: self.warnings.append(m))

    def file(self, edit=None, name='val.json'):
        coco = copy.deepcopy(TRUTH)
        if edit:
            edit(coco)
        return str(save(self.folder / name, coco))

    def dataset(self, path, **settings):
        defaults = dict(metainfo=dict(classes=CLASSES), data_prefix=dict(img=''), pipeline=[pack])
        return dict(defaults, type='CocoDataset', ann_file=path, serialize_data=False) | settings

    def _start(self, **parts):
        runner = copy.copy(self.runner)
        runner._hooks, runner.model, runner._has_loaded = [], Table(), False
        for split, (dataset, evaluator, loop) in parts.items():
            sampler = dict(type='DefaultSampler', shuffle=False)
            loader = dict(dataset=dataset, batch_size=99, sampler=sampler)
            vars(runner).update({f'_{split}_dataloader': loader, f'_{split}_loop': loop})
            vars(runner)[f'_{split}_evaluator'] = evaluator
        check_annotations(runner)
        return runner

    def test(self, path, data=(), **metric):
        dataset = self.dataset(path, test_mode=True) | dict(data)
        metric = dict(type='CocoMetric', ann_file=path, classwise=True) | metric
        return self._start(test=(dataset, metric, {})).test()

    def train(self, dataset, val=None):
        parts = dict(train=(dataset, None, dict(by_epoch=True, max_epochs=1)))
        if val:
            parts['val'] = self.dataset(val), dict(type='CocoMetric', ann_file=val), {}
        runner = self._start(**parts)
        runner.optim_wrapper = dict(optimizer=dict(type='SGD', lr=0))
        return runner.train().seen


@pytest.fixture
def runs(table_runner, tmp_path, monkeypatch):
    monkeypatch.setattr('mmengine.model.BaseModule.init_weights', lambda _: None)
    return Runs(table_runner, tmp_path, monkeypatch)


def assert_right(result):
    expected = list(coco_ap(TRUTH, FOUND).values())
    assert 100 * result['coco/bbox_mAP'] == pytest.approx(sum(expected) / 3, abs=0.051)
    by_class = [100 * result[f'coco/{name}_precision'] for name in CLASSES]
    assert by_class == pytest.approx(expected, abs=0.051)


def test_a_clean_file_gets_no_warning(runs):
    assert_right(runs.test(runs.file()))
    runs.train(runs.dataset(runs.file()), runs.file())
    assert not runs.warnings


@pytest.mark.parametrize('export', SAME)
def test_an_export_is_scored_and_trained_on_as_the_clean_file(runs, export):
    path = runs.file(SAME[export])
    before = open(path).read()
    assert_right(runs.test(path))
    clean = runs.dataset(runs.file(name='clean.json'))
    assert runs.train(runs.dataset(path)) == runs.train(clean)
    assert open(path).read() == before


def test_a_metric_without_a_file_gets_the_mended_objects(runs):
    assert_right(runs.test(runs.file(SAME['zero area']), ann_file=None))
    with pytest.raises(InputError, match='has no objects'):
        runs.test(runs.file(lambda coco: coco.pop('annotations')), ann_file=None)


def test_results_and_classes_keep_their_ids_in_any_order(runs, tmp_path):
    ids = {1: '30', 2: '007', 3: '12'}
    edit = both(
        each('categories', id=lambda entry: ids[entry['id']]),
        each('annotations', category_id=lambda entry: int(ids[entry['category_id']])),
    )
    assert_right(runs.test(runs.file(edit), outfile_prefix=str(tmp_path / 'out')))
    written = json.loads((tmp_path / 'out.bbox.json').read_text())
    assert {entry['category_id'] for entry in written} == set(ids.values())


def _drop_cats(coco):
    coco['categories'].pop(0)
    coco['annotations'] = [entry for entry in coco['annotations'] if entry['category_id'] != 1]


def test_a_class_that_the_file_lacks_shifts_no_label(runs, tmp_path):
    result = runs.test(runs.file(_drop_cats), outfile_prefix=str(tmp_path / 'out'))
    expected = coco_ap(TRUTH, FOUND)
    assert 100 * result['coco/bbox_mAP'] == pytest.approx((expected[2] + expected[3]) / 2, abs=0.06)
    written = json.loads((tmp_path / 'out.bbox.json').read_text())
    assert len(written) == sum(entry['category_id'] != 1 for entry in FOUND)
    assert {entry['category_id'] for entry in written} == {2, 3}


@pytest.mark.parametrize(('message', 'edit'), DOUBTED.items())
def test_a_doubt_is_named_once(runs, message, edit):
    runs.test(runs.file(edit))
    assert sum(bool(re.search(message, line)) for line in runs.warnings) == 1


@pytest.mark.parametrize(
    ('message', 'edit'),
    [
        *REFUSED.items(),
        ('has no objects', lambda coco: coco.pop('annotations')),
        ('has no objects', each('annotations', iscrowd=1)),
        ('has no objects.* on images that the file does not', each('annotations', image_id=99)),
        ('has no "file_name"', first('images', file_name=...)),
        ("lacks the class 'cat'", each('categories', name=lambda e: e['name'].upper())),
        ("both named 'dog'", first('categories', name='dog')),
        ("lacks the class 'cat'.* of 'kitten'", first('categories', name='kitten')),
        ('no sound mAP: the labels are shifted', both(parent('pets'), shifted(-1))),
        ('no sound mAP', each('annotations', category_id=lambda e: e['category_id'] % 3 + 1)),
    ],
)
def test_a_fault_is_named(runs, message, edit):
    with pytest.raises(InputError, match=message):
        runs.test(runs.file(edit))


def test_results_alone_need_no_objects(runs, tmp_path):
    path = runs.file(lambda coco: coco.pop('annotations'))
    runs.test(path, format_only=True, outfile_prefix=str(tmp_path / 'out'))
    assert len(json.loads((tmp_path / 'out.bbox.json').read_text())) == len(FOUND)


def test_the_data_set_and_the_metric_must_list_the_same_images(runs):
    for edit, cause in (
        (lambda coco: coco['images'].pop(), 'lacks that id'),
        (first('images', file_name='other.png'), 'gives that id to other.png'),
    ):
        with pytest.raises(InputError, match=cause):
            runs.test(runs.file(), ann_file=runs.file(edit, 'other.json'))


def test_only_the_images_that_were_run_are_scored(runs):
    part = dict(TRUTH, images=TRUTH['images'][:12])
    expected = mean_ap(part, [entry for entry in FOUND if entry['image_id'] <= 12])
    result = runs.test(runs.file(), data=dict(indices=12))
    assert 100 * result['coco/bbox_mAP'] == pytest.approx(expected, abs=0.051)


def test_a_label_past_the_classes_is_named(runs):
    with pytest.raises(InputError, match='predicts a label past the 2'):
        runs.test(runs.file(), data=dict(metainfo=dict(classes=CLASSES[:2])))


def test_files_in_different_orders_train_together(runs):
    clean = runs.dataset(runs.file())
    other = runs.dataset(runs.file(SAME['categories in reverse'], 'other.json'))
    seen = runs.train(dict(type='ConcatDataset', datasets=[clean, other]), other['ann_file'])
    assert seen[:24] == seen[24:] and not runs.warnings


def test_a_data_set_that_sorts_the_categories_itself_is_left_to_it(runs):
    dataset = runs.dataset(
        runs.file(SAME['categories in reverse'], 'other.json'), type='Objects365V1Dataset'
    )
    assert runs.train(dataset, runs.file()) == runs.train(runs.dataset(runs.file()))
    assert not runs.warnings


def test_an_empty_training_set_is_named(runs):
    path = runs.file(each('annotations', image_id=99))
    with pytest.raises(
        InputError, match='nothing to train on.* on images that the file does not list'
    ):
        runs.train(runs.dataset(path, filter_cfg=dict(filter_empty_gt=True)))


def test_masks_are_checked_where_they_are_needed(runs):
    for mask in [], [[1, 2, 3, 4]], dict(size=[9, 9], counts='a'):
        with pytest.raises(InputError, match='no usable "segmentation"'):
            runs.test(runs.file(each('annotations', segmentation=mask)), metric='segm')
    steps = [dict(type='LoadAnnotations', with_mask=True)]
    with pytest.raises(InputError, match='has no "segmentation"'):
        checked_dataset(runs.dataset(runs.file(), pipeline=steps))


@pytest.mark.parametrize(
    ('size', 'orientation', 'color_type', 'fault'),
    [
        ((300, 200), 1, 'color', None),
        ((200, 300), 6, 'color', None),
        ((300, 200), 6, 'color_ignore_orientation', None),
        ((300, 200), 6, 'color', 'loads as 200 x 300 .* EXIF'),
        ((150, 100), 1, 'color', 'loads as 150 x 100 .* list 300 x 200. Use the pictures'),
    ],
)
def test_a_picture_is_found_by_a_windows_path_and_its_size_is_checked(
    runs, tmp_path, size, orientation, color_type, fault
):
    (tmp_path / 'images').mkdir()
    (exif := Image.Exif())[0x0112] = orientation
    Image.new('RGB', size).save(tmp_path / 'images/a.jpg', exif=exif)
    path = runs.file(first('images', file_name='images\\a.jpg'))
    steps = [dict(type='LoadImageFromFile', color_type=color_type)]
    dataset = checked_dataset(
        runs.dataset(path, data_prefix=dict(img=str(tmp_path)), pipeline=steps)
    )
    if fault:
        with pytest.raises(InputError, match=fault):
            check_pictures(dataset, 1)
    else:
        check_pictures(dataset, 1)
        assert dataset[0]['ori_shape'] == (200, 300)


def test_a_data_set_still_pickles_for_its_workers(runs):
    dataset = checked_dataset(runs.dataset(runs.file(SAME['one id for all']), pipeline=[]))
    assert pickle.loads(pickle.dumps(dataset))[3] == dataset[3]


def test_the_command_reads_an_export_with_a_byte_order_mark(capsys, few_scenes, scratch, tmp_path):
    root = shutil.copytree(few_scenes, tmp_path / 'data', symlinks=True)
    path = root / 'annotations/instances_val2017.json'
    coco = json.loads(path.read_text())
    command = ['test', DEMO, '--data-root', str(root), '--work-dir']
    main([*command, 'clean'])
    both(SAME['ids from 0'], each('annotations', iscrowd=...), parent('cross'))(coco)
    path.write_text(json.dumps(coco), encoding='utf-8-sig')
    main([*command, 'export'])
    assert metrics('export')['coco/bbox_mAP'] == metrics('clean')['coco/bbox_mAP']
    for text, cause in (
        ('{"images": [', 'not valid JSON'),
        (json.dumps(coco).replace('.png', '.jpg'), 'No such file'),
    ):
        path.write_text(text)
        assert cause in refusal(capsys, *command, 'faulty')


def test_a_detector_that_follows_its_files_order_is_refused_if_two_of_many_classes_moved(
    runs, monkeypatch
):
    categories = [dict(id=i + 1, name=f'class {i}') for i in range(8)]
    truth, found = scenes(range(1, 41), 4, categories)
    monkeypatch.setitem(globals(), 'TRUTH', truth), monkeypatch.setitem(globals(), 'FOUND', found)
    names = [category['name'] for category in categories]
    assert runs.test(runs.file(), dict(metainfo=dict(classes=names)))['coco/bbox_mAP'] > 0
    names[:2] = names[1::-1]
    with pytest.raises(InputError, match='no sound mAP'):
        runs.test(runs.file(), dict(metainfo=dict(classes=names)))
