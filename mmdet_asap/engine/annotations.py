"""Makes MMDetection's COCO data set and metric read through `AnnotationFile`, and checks them.

Stock gives label i to the file's i-th category that is among the classes. Here label i is always
the i-th of metainfo.classes, found in the file by its name.
"""

import contextlib
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmengine.evaluator import Evaluator
from mmengine.fileio import get_local_path
from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, METRICS, Registry
from mmengine.runner import Runner

from mmdet_asap.coco.annotations import AnnotationFile, check_size, has_listed_size, has_mask
from mmdet_asap.coco.overlaps import mislabelled_images
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.swap import swap, swapped_class


def check_annotations(runner: Runner) -> None:
    """Makes a Runner that has yet to build its loops read its COCO files through our checks."""
    swap(runner, _CheckedRunner)
    runner.register_hook(AnnotationCheckHook())


def checked_dataset(settings: dict[str, Any]) -> Any:
    """Builds a data set that is read through the same checks, for use without a Runner."""
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints.
        return DATASETS.build(_with_checks(settings, DATASETS, CocoDataset, CheckedDataset))


def check_pictures(dataset: Any, count: int | None = None, decode: bool = False) -> None:
    """Refuses a picture, of the first `count`, that is unreadable or not of its listed size.

    Without `decode`, most are judged by their header alone, which is quick.
    """
    for part in _unwrapped(dataset):
        steps = getattr(getattr(part, 'pipeline', None), 'transforms', None)
        if not steps or type(steps[0]) is not LoadImageFromFile or steps[0].backend_args:
            continue
        for info in map(part.get_data_info, range(len(part))[:count]):
            path, listed = str(info['img_path']), (info.get('width'), info.get('height'))
            if '://' in path or (not decode and has_listed_size(path, listed)):
                continue
            try:
                loaded = steps[0](info)
            except Exception as error:  # Each decoder has its own.
                cause = getattr(error, 'strerror', None) or 'it is damaged'
                raise InputError(
                    f'Cannot read the image {path}: {cause}. Restore it, or check --data-root.'
                ) from error
            if loaded:
                check_size(path, loaded['ori_shape'][::-1], listed)


class AnnotationCheckHook(Hook):
    """Checks the data at the start of a run. CocoMetric would first look at it after the run."""

    def before_train(self, runner: Runner) -> None:
        parts = list(_unwrapped(runner.train_dataloader.dataset))
        if all(isinstance(part, CheckedDataset) for part in parts):
            _require_objects(parts, 'to train on')
        check_pictures(runner.train_dataloader.dataset)
        if runner.val_loop:
            _prepare_scoring(runner.val_dataloader.dataset, runner.val_evaluator, testing=False)

    def before_test(self, runner: Runner) -> None:
        _prepare_scoring(runner.test_dataloader.dataset, runner.test_evaluator, testing=True)


class CheckedDataset:
    """A mixin that makes a CocoDataset read through `AnnotationFile`."""

    READERS = 'COCOAPI', 'load_data_list', 'parse_data_info'
    ann_file: str
    has_objects: bool  # of the config's classes, crowds apart
    notes: list[str]

    def COCOAPI(self: Any, path: str) -> COCO:
        file = AnnotationFile(path)
        self.notes = file.notes
        _warn(file.notes)
        self.has_objects = _order_categories(file, self.metainfo.get('classes'))
        for image in file.images.values():
            if image['file_name'] is None:
                raise InputError(f'{path}: image {image["id"]!r} has no "file_name". Add it.')
        ids = {str(entry['id']) for entry in file.objects if type(entry.get('id')) in (int, str)}
        return _Index(file, renumber=len(ids) < len(file.objects))

    def filter_data(self: Any) -> list[dict]:
        images = super().filter_data()  # type: ignore[misc]
        if not images:
            _require_objects([self], 'to train on')
            raise InputError(f'{self.ann_file} gives an empty data set. Check filter_cfg.')
        if any(getattr(step, 'with_mask', False) for step in self.pipeline.transforms):
            for image in images:
                if any('mask' not in instance for instance in image['instances']):
                    raise InputError(
                        f'{self.ann_file}: an object of image {image["img_id"]!r} has no '
                        '"segmentation". Export masks, or set with_mask=False in the pipeline.'
                    )
        return images


class CheckedMetric:
    """The same for a CocoMetric. `prepare` must be called once it knows its classes."""

    READERS = '__init__', 'process', 'results2json'
    _coco_api: Any
    format_only: bool
    testing = False

    def __init__(self, ann_file: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.ann_file = ann_file
        if ann_file is not None:
            with get_local_path(ann_file, backend_args=settings.get('backend_args')) as path:
                self.file = AnnotationFile(path)
            self.notes = self.file.notes

    def prepare(self: Any) -> None:
        self.has_objects = _order_categories(self.file, (self.dataset_meta or {}).get('classes'))
        # To pycocotools a match with id 0 is no match, and two objects of one id are one.
        self._coco_api = _Index(self.file, renumber=True)
        if 'segm' in self.metrics and not self.format_only:
            ids = set(self._coco_api.get_cat_ids(cat_names=self.dataset_meta['classes']))
            for entry in self.file.objects:
                image = self._coco_api.imgs[entry['image_id']]
                if entry['category_id'] in ids and not has_mask(entry, image):
                    raise InputError(
                        f'{self.ann_file}: an object of image {image["id"]!r} has no usable '
                        '"segmentation". Give polygons of three points or more, or RLE of the '
                        "image's size, or take 'segm' out of the evaluator's metric."
                    )

    def score_only(self: Any, dataset: Any) -> None:
        """Limits AP to the data set's images, each of which the file must list alike."""
        listed, ids = self._coco_api.imgs, set()
        for info in map(dataset.get_data_info, range(len(dataset))):
            key, path = info['img_id'], info['img_path']
            name = listed[key]['file_name'] if key in listed else ''
            if key not in listed or Path(name or path).stem != Path(path).stem:
                theirs = f'gives that id to {name}' if name else 'lacks that id'
                raise InputError(
                    f"The data set has {path} as image {key!r}, but the evaluator's "
                    f'{self.ann_file} {theirs}. Give both the same ann_file.'
                )
            ids.add(key)
        self.img_ids = [key for key in listed if key in ids]

    def process(self: Any, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if self._coco_api is None and any('instances' not in sample for sample in data_samples):
            raise InputError(
                "The evaluator has no ann_file. Give it one, or add 'instances' to the meta_keys "
                'of PackDetInputs.'
            )
        super().process(data_batch, data_samples)  # type: ignore[misc]

    def results2json(self: Any, results: Sequence[dict], outfile_prefix: str) -> dict:
        coco = self._coco_api
        self.cat_ids = coco.get_cat_ids(cat_names=self.dataset_meta['classes'])
        if any((result['labels'] >= len(self.cat_ids)).any() for result in results):
            raise InputError(
                f'The detector predicts a label past the {len(self.cat_ids)} of metainfo.classes. '
                "List all its classes there, or set the model's num_classes to match."
            )
        listed = np.array(['stand_in' not in coco.cats[key] for key in self.cat_ids])
        if not listed.all():  # The file has no id for such a class, so no result can name it.
            results = [_select(result, listed[result['labels']]) for result in results]
        files = super().results2json(results, outfile_prefix)  # type: ignore[misc]
        if {'bbox', 'segm'} & set(self.metrics):
            self._check_labels(results)
        # `classwise` names pycocotools' columns, which are in order of id, from this list.
        self.cat_ids = sorted(self.cat_ids)
        return files

    def _check_labels(self: Any, results: Sequence[dict]) -> None:
        coco = self._coco_api
        ids = dict.fromkeys([*self.cat_ids, *coco.cats])
        label = {key: place for place, key in enumerate(ids)}
        found, objects = [], []
        for result in results:
            found.append(np.column_stack([result[key] for key in ('bboxes', 'scores', 'labels')]))
            entries = coco.imgToAnns.get(result['img_id'], ())
            rows = np.array([(*e['bbox'], e['iscrowd'], label[e['category_id']]) for e in entries])
            objects.append(rows.reshape(-1, 6).astype(float))
            objects[-1][:, 2:4] += objects[-1][:, :2]
        names = [coco.cats[key]['name'] for key in ids]
        # A detector that stock trained follows its file's order.
        listed = self.file.categories if self.ann_file else {}
        in_file_order = [label[key] for key in listed if key in self.cat_ids]
        if fault := mislabelled_images(found, objects, names, in_file_order):
            message = (
                f"There is no sound mAP: {fault}. Check the objects' category ids, and that "
                'metainfo.classes is in the order in which the detector learnt them.'
            )
            if self.testing and not self.format_only:
                raise InputError(message)
            _warn([message])  # A training may have yet to learn its labels.


class _CheckedRunner:
    """Makes a Runner add our mixins as it builds its loops, so the dumped config stays stock."""

    def build_dataloader(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        dataloader = _with_checks(dataloader, DATASETS, CocoDataset, CheckedDataset)
        return super().build_dataloader(dataloader, *args, **kwargs)  # type: ignore[misc]

    def build_evaluator(self, evaluator: Any) -> Any:
        evaluator = _with_checks(evaluator, METRICS, CocoMetric, CheckedMetric)
        return super().build_evaluator(evaluator)  # type: ignore[misc]


class _Index(COCO):
    """pycocotools' index of a file that has been read."""

    def __init__(self, file: AnnotationFile, renumber: bool) -> None:
        super().__init__()
        if renumber:
            for number, entry in enumerate(file.objects, 1):
                entry['id'] = number
        self.dataset = file.content
        self.createIndex()
        self.img_ann_map, self.cat_img_map = self.imgToAnns, self.catToImgs

    # pycocotools takes one id that is a string for a list of letters.
    def get_ann_ids(self, img_ids: Any = (), *args: Any, **kwargs: Any) -> list:
        return super().get_ann_ids(_listed(img_ids), *args, **kwargs)

    def loadCats(self, ids: Any = ()) -> list:
        return super().loadCats(_listed(ids))


def _with_checks(node: Any, registry: Registry, stock: type, mixin: Any) -> Any:
    """Copies a config's section, and adds `mixin` to each type that is `stock` or a subclass.

    A subclass that overrides one of `mixin.READERS` may have a format of its own, and is left.
    """
    if type(node) in (list, tuple):
        return type(node)(_with_checks(part, registry, stock, mixin) for part in node)
    if not isinstance(node, dict):
        return node
    copy = node.copy()
    for key in {'dataset', 'datasets', 'metrics'} & node.keys():
        copy[key] = _with_checks(node[key], registry, stock, mixin)
    kind = node.get('type')
    if isinstance(kind, str):
        with registry.switch_scope_and_registry(node.get('_scope_')) as scoped:
            kind = scoped.get(kind)
    if isinstance(kind, type) and issubclass(kind, stock):
        if all(getattr(kind, name) is getattr(stock, name) for name in mixin.READERS):
            copy['type'] = swapped_class(kind, mixin)  # type: ignore[arg-type]
    return copy


def _order_categories(file: AnnotationFile, classes: Any) -> bool:
    """Sorts the categories into the order of `classes`. Returns whether those have any object."""
    classes = _listed(classes) or ()
    used = Counter(entry['category_id'] for entry in file.objects)
    # Those with objects go first: Roboflow lists an empty parent, often with a class's name.
    others = sorted(file.categories.values(), key=lambda category: not used[category['id']])
    next_id = 1 + max((key for key in file.categories if isinstance(key, int)), default=0)
    id_type = type(others[0]['id']) if others else int
    ordered: list[dict] = []
    for name in classes:
        category = next((c for c in others if c['name'] == str(name)), None)
        if category is None:
            category = dict(id=id_type(next_id + len(ordered)), stand_in=True)
        else:
            others.remove(category)
        ordered.append(dict(category, name=name))  # A class may be a number.
    names = set(map(str, classes))
    absent = [category['name'] for category in ordered if 'stand_in' in category]
    for other in (category for category in others if used[category['id']]):
        if other['name'] in names:
            raise InputError(
                f'{file.path}: two categories with objects are both named {other["name"]!r}. '
                'Merge them, or rename one.'
            )
        if absent:
            raise InputError(
                f'{file.path} lacks the class {absent[0]!r} of metainfo.classes, and has objects '
                f'of {other["name"]!r}, which is none of them. Correct the names, or list '
                f'{absent[0]!r} under "categories" too.'
            )
    file.content['categories'] = ordered + [c for c in others if c['name'] not in names]
    ids = {category['id'] for category in ordered}
    return any(entry['category_id'] in ids and not entry['iscrowd'] for entry in file.objects)


def _prepare_scoring(dataset: Any, evaluator: Evaluator, testing: bool) -> None:
    check_pictures(dataset)
    parts = [part for part in _unwrapped(dataset) if isinstance(part, CheckedDataset)]
    for metric in (each for each in evaluator.metrics if isinstance(each, CheckedMetric)):
        metric.testing = testing
        if metric.ann_file:
            metric.prepare()
        if metric.format_only:
            continue
        # Other evaluators give each metric a part of the data set.
        if metric.ann_file and parts and type(evaluator) is Evaluator:
            metric.score_only(dataset)
        purpose = 'to score. To write results alone, set format_only and outfile_prefix'
        _require_objects([metric] if metric.ann_file else parts, purpose)


def _require_objects(readers: Sequence[Any], purpose: str) -> None:
    if readers and not any(reader.has_objects for reader in readers):
        raise InputError(
            f'{readers[0].ann_file} has no objects of metainfo.classes, crowds apart, so there is '
            f'nothing {purpose}. {" ".join(readers[0].notes)}'.rstrip()
        )


def _unwrapped(dataset: Any) -> Iterator[Any]:
    """The data set, or those that it wraps."""
    inner = [dataset.dataset] if hasattr(dataset, 'dataset') else getattr(dataset, 'datasets', ())
    if not inner:
        yield dataset
    for part in inner:
        yield from _unwrapped(part)


def _select(result: dict, kept: np.ndarray) -> dict:
    columns = result.keys() & {'bboxes', 'scores', 'labels', 'mask_scores'}
    chosen = {key: result[key][kept] for key in columns}
    if 'masks' in result:
        chosen['masks'] = [result['masks'][row] for row in np.flatnonzero(kept)]
    return {**result, **chosen}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _warn(lines: Sequence[str]) -> None:
    for line in lines:
        MMLogger.get_current_instance().warning(line)
