"""MMDetection's COCO data set and metric, made to read through `AnnotationFile`.

Each file is still parsed once by each, and stays as it is on disk.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from mmcv.transforms import LoadImageFromFile
from mmdet.datasets import CocoDataset
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmengine.fileio import get_local_path
from mmengine.logging import MMLogger
from mmengine.registry import DATASETS, METRICS, Registry

from mmdet_asap.coco.annotations import AnnotationFile, has_mask
from mmdet_asap.coco.mislabelling import mislabelling
from mmdet_asap.coco.overlaps import Overlaps
from mmdet_asap.errors import InputError
from mmdet_asap.hosts.swap import swapped_class


def checked_data(node: Any) -> Any:
    """A copy of a data loader's or data set's config, whose COCO data sets are checked."""
    readers = ['COCOAPI', 'load_data_list', 'parse_data_info']
    return _checked(node, DATASETS, CocoDataset, CheckedDataset, readers)


def checked_metrics(node: Any) -> Any:
    """A copy of an evaluator's config, whose COCO metrics are checked."""
    readers = ['__init__', 'process', 'results2json']
    return _checked(node, METRICS, CocoMetric, CheckedMetric, readers)


def _checked(node: Any, registry: Registry, stock: type, mixin: type, readers: list[str]) -> Any:
    """A subclass that has `readers` of its own may have a format of its own, and is left."""
    if type(node) in (list, tuple):
        return type(node)(_checked(part, registry, stock, mixin, readers) for part in node)
    if not isinstance(node, dict):
        return node
    copy = node.copy()
    for key in {'dataset', 'datasets', 'metrics'} & node.keys():
        copy[key] = _checked(node[key], registry, stock, mixin, readers)
    kind = node.get('type')
    if isinstance(kind, str):
        with registry.switch_scope_and_registry(node.get('_scope_')) as scoped:
            kind = scoped.get(kind)
    if isinstance(kind, type) and issubclass(kind, stock):
        if all(getattr(kind, name) is getattr(stock, name) for name in readers):
            copy['type'] = swapped_class(kind, mixin)  # type: ignore[arg-type]
    return copy


@dataclass
class Labels:
    """How a file answers to a config's classes."""

    path: str
    classes: list[str]
    names: list[str]  # of the labels, in order
    objects: int  # of those classes, crowds apart
    notes: list[str]
    by_class: bool = True  # False where labels do not count, as in the recall of proposals


def _match_classes(file: AnnotationFile, classes: Sequence[str] | None) -> Labels:
    """Also takes out of `file` the categories that would shift the labels."""
    categories = file.content['categories']
    classes = [classes] if isinstance(classes, str) else list(classes or ())
    spelling = {str(name): name for name in classes}  # Classes may be numbers.
    for category in categories:
        category['name'] = spelling.get(category['name'], category['name'])
    wanted, used = Counter(classes), Counter(entry['category_id'] for entry in file.objects)
    for name, count in Counter(category['name'] for category in categories).items():
        if 0 < wanted[name] < count:
            # Roboflow lists first a parent category, which often has the name of a class.
            twins = [c for c in categories if c['name'] == name]
            kept = [c for c in twins if used[c['id']]] or twins[-1:]
            if len(kept) > wanted[name]:
                raise InputError(
                    f'{file.path}: categories {kept[0]["id"]!r} and {kept[1]["id"]!r} are both '
                    f'named {name!r}, which shifts the labels. Merge them, or rename one.'
                )
            categories[:] = [c for c in categories if c['name'] != name or c in kept]
    names = [category['name'] for category in categories if category['name'] in wanted]
    ids = {category['id'] for category in categories if category['name'] in wanted}
    objects = sum(entry['category_id'] in ids and not entry['iscrowd'] for entry in file.objects)
    notes = [*file.notes, *_class_notes(file, classes, names, used)]
    return Labels(str(file.path), classes, names, objects, notes)


def _class_notes(
    file: AnnotationFile, classes: list[str], names: list[str], used: Counter
) -> list[str]:
    notes = []
    pairs = zip_longest(map(repr, names), map(repr, classes), fillvalue='absent')
    for label, (name, expected) in enumerate(pairs):
        if name != expected:
            notes.append(
                f'Label {label} is {expected} in the config, but {name} in the annotation file '
                f'{file.path}, so mAP and class names may be wrong. List the same classes, in the '
                "same order, in the file's categories and the data set's metainfo.classes."
            )
            break
    counts = {c['name']: used[c['id']] for c in file.content['categories']}
    empty = [name for name in classes if not counts.get(name)]
    others = [name for name in counts.keys() - set(classes) if counts[name]]
    if empty and others:
        other = max(sorted(others), key=counts.__getitem__)
        notes.append(
            f'{file.path} has no object of the class {empty[0]!r}, and {counts[other]:,} of '
            f'{other!r}, which is not in metainfo.classes. Check that no name is misspelt, and '
            'that the category ids are not shifted by one.'
        )
    return notes


def _refuse_other_classes(file: AnnotationFile, labels: Labels) -> None:
    if not labels.names:
        names = ', '.join(str(category['name']) for category in file.content['categories'][:5])
        raise InputError(
            f"The categories of {file.path} ({names}) have none of the config's classes "
            f"({', '.join(map(str, labels.classes[:5]))}). Set the data set's metainfo.classes."
        )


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


def _listed(ids: Any) -> Any:
    return [ids] if isinstance(ids, str) else ids


class _SizeCheck:
    """A pipeline step after an image is read: boxes drawn at another size would be misplaced."""

    def __init__(self, ann_file: str) -> None:
        self.ann_file, self.warned = ann_file, False

    def __call__(self, info: dict) -> dict:
        height, width = info['ori_shape']
        listed = info.get('width'), info.get('height')
        if all(listed) and listed != (width, height) and not self.warned:
            self.warned = True
            MMLogger.get_current_instance().warning(
                f'{info["img_path"]} is {width} x {height} pixels, but {listed[0]} x {listed[1]} '
                f'in {self.ann_file}, so its boxes may be misplaced, as may those of later images. '
                'Use the images that were labelled, neither resized nor turned by an EXIF tag.'
            )
        return info


class CheckedDataset:
    """Goes in front of a CocoDataset."""

    file_labels: Labels  # once the file is read

    def COCOAPI(self: Any, path: str) -> COCO:
        file = AnnotationFile(path)
        self.file_labels = _match_classes(file, self.metainfo.get('classes'))
        if not self.test_mode:
            _refuse_other_classes(file, self.file_labels)
        for image in file.images.values():
            if image['file_name'] is None:
                raise InputError(f'{path}: image {image["id"]!r} has no "file_name". Add it.')
        steps = self.pipeline.transforms
        if steps and type(steps[0]) is LoadImageFromFile:
            steps.insert(1, _SizeCheck(path))
        ids = {str(entry['id']) for entry in file.objects if type(entry.get('id')) in (int, str)}
        return _Index(file, renumber=len(ids) < len(file.objects))

    def filter_data(self: Any) -> list[dict]:
        images = super().filter_data()  # type: ignore[misc]
        if not images:
            raise InputError(
                f'{self.ann_file} gives an empty data set. Check filter_cfg, and that it has '
                f'objects of the metainfo.classes. {" ".join(self.file_labels.notes)}'.rstrip()
            )
        if not (self.test_mode or any(image['instances'] for image in images)):
            self.file_labels.notes.append(f'{self.ann_file} has no object to train on.')
        if any(getattr(step, 'with_mask', False) for step in self.pipeline.transforms):
            for image in images:
                if any('mask' not in instance for instance in image['instances']):
                    raise InputError(
                        f'{self.ann_file}: an object of image {image["img_id"]!r} has no '
                        '"segmentation". Export masks, or set with_mask=False in the pipeline.'
                    )
        return images


class CheckedMetric:
    """Goes in front of a CocoMetric. `prepare` must be called once it knows its classes."""

    _coco_api: Any
    format_only: bool

    def __init__(self, ann_file: str | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self.file = None
        if ann_file is not None:
            with get_local_path(ann_file, backend_args=settings.get('backend_args')) as path:
                self.file = AnnotationFile(path)
            if settings.get('sort_categories'):
                self.file.content['categories'].sort(key=lambda category: category['id'])
            # To pycocotools a match with id 0 is no match, and two objects of one id are one.
            self._coco_api = _Index(self.file, renumber=True)

    def prepare(self: Any) -> Labels:
        labels = _match_classes(self.file, (self.dataset_meta or {}).get('classes'))
        labels.by_class = self._by_class
        _refuse_other_classes(self.file, labels)
        if 'segm' in self.metrics and not self.format_only:
            ids = set(self._coco_api.get_cat_ids(cat_names=labels.names))
            for entry in self.file.objects:
                image = self._coco_api.imgs[entry['image_id']]
                if entry['category_id'] in ids and not has_mask(entry, image):
                    raise InputError(
                        f'{labels.path}: an object of image {image["id"]!r} has no usable '
                        '"segmentation". Give polygons of three points or more, or RLE of the '
                        "image's size, or take 'segm' out of the evaluator's metric."
                    )
        return labels

    @property
    def _by_class(self: Any) -> bool:
        return bool({'bbox', 'segm'} & set(self.metrics))

    def process(self: Any, data_batch: Any, data_samples: Sequence[dict]) -> None:
        if self._coco_api is None and any('instances' not in sample for sample in data_samples):
            raise InputError(
                "The evaluator has no ann_file. Give it one, or add 'instances' to the meta_keys "
                'of PackDetInputs.'
            )
        super().process(data_batch, data_samples)  # type: ignore[misc]

    def results2json(self: Any, results: Sequence[dict], outfile_prefix: str) -> dict:
        self.cat_ids = self._coco_api.get_cat_ids(cat_names=self.dataset_meta['classes'])
        if any((result['labels'] >= len(self.cat_ids)).any() for result in results):
            raise InputError(
                "The detector predicts a label past the annotation file's categories. List the "
                "same classes there and in metainfo.classes, and set the model's num_classes to "
                'match.'
            )
        if self._by_class:
            self._fault = _mislabelling(results, self._coco_api, self.cat_ids)
        files = super().results2json(results, outfile_prefix)  # type: ignore[misc]
        # `classwise` names pycocotools' columns, which are in order of id, from this list.
        self.cat_ids = sorted(self.cat_ids)
        return files

    def compute_metrics(self, results: list) -> dict[str, float]:
        self._fault = None
        metrics = super().compute_metrics(results)  # type: ignore[misc]
        if self._fault:
            MMLogger.get_current_instance().warning(
                f'mAP is low because {self._fault}. Unless training has only begun, check the '
                "objects' category ids, and that the categories are in the training file's order."
            )
        return metrics


def _mislabelling(results: Sequence[dict], coco: COCO, cat_ids: list) -> str | None:
    categories = {key: category['name'] for key, category in coco.cats.items()}
    label = {key: place for place, key in enumerate(categories)}
    rows = [
        (image, label[entry['category_id']], entry['iscrowd'], *entry['bbox'])
        for image, result in enumerate(results)
        for entry in coco.imgToAnns.get(result['img_id'], ())
    ]
    truth = np.array(rows, dtype=float).reshape(-1, 7)
    found = {k: np.concatenate([r[k] for r in results]) for k in ('bboxes', 'scores', 'labels')}
    images = np.arange(len(results)).repeat([len(result['scores']) for result in results])
    boxes = found['bboxes'].astype(float).reshape(-1, 4)
    boxes[:, 2:] -= boxes[:, :2]
    overlaps = Overlaps(boxes, images, truth[:, 3:], truth[:, 0], truth[:, 2] > 0)
    labels = np.array([label[key] for key in cat_ids])[found['labels'].astype(int)]
    return mislabelling(overlaps, found['scores'], labels, truth[:, 1].astype(int), categories)
