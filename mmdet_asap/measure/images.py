"""The images to measure on: a config's test set, or a folder of pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dataset import BaseDataset, pseudo_collate

from mmdet_asap.engine.annotations import check_pictures, checked_dataset
from mmdet_asap.engine.configs import sections
from mmdet_asap.errors import InputError
from mmdet_asap.measure.pictures import objects_of, pictures_in
from mmdet_asap.measure.scoring import GroundTruth


def build_dataset(cfg: Config, folder: str | None, count: int = 0) -> Any:
    """The pictures in `folder`, or else the test set. The first `count` are checked."""
    if not cfg.get('test_dataloader'):
        raise InputError(f'{cfg.filename} has no test_dataloader. Add one, to measure on.')
    if folder:
        dataset = _folder_dataset(Path(folder).expanduser(), cfg)
    else:
        dataset = checked_dataset(cfg.test_dataloader.dataset)
    if not len(dataset):
        raise InputError(f'The test set of {cfg.filename} has no images. Check --data-root.')
    check_pictures(dataset, count)
    return dataset


def read_batch(dataset: Any, index: int) -> dict[str, Any]:
    """One image, as `test_step` takes it."""
    try:
        return pseudo_collate([dataset[index]])
    except Exception:
        check_pictures(dataset, index + 1, decode=True)  # A cut file has a sound header.
        raise


def ground_truth(cfg: Config, dataset: Any, count: int) -> GroundTruth:
    """The labels of the first images, under the rules of the config's evaluator."""
    metrics = sections(cfg.get('test_evaluator'))
    voc = next((metric for metric in metrics if 'VOCMetric' in str(metric.get('type'))), None)
    objects = [objects_of(dataset.get_data_info(index)) for index in range(count)]
    return GroundTruth(objects, dataset.metainfo.get('classes') or (), voc)


class _Pictures(BaseDataset):
    def __init__(self, files: Sequence[Path], pipeline: Sequence[Any]) -> None:
        self.files = files
        super().__init__(pipeline=list(pipeline), test_mode=True)

    def load_data_list(self) -> list[dict[str, Any]]:
        return [dict(img_id=i, img_path=str(f), instances=[]) for i, f in enumerate(self.files)]


def _folder_dataset(folder: Path, cfg: Config) -> BaseDataset:
    files = pictures_in(folder)
    steps = next((p['pipeline'] for p in sections(cfg.test_dataloader) if 'pipeline' in p), None)
    if not steps:
        raise InputError(f'The test set of {cfg.filename} has no pipeline for --images. Add one.')
    return _Pictures(files, [step for step in steps if 'Annotations' not in str(step['type'])])
