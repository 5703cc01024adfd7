"""An exported file in a model's place, so that a config's evaluator can score it."""

from typing import Any

import mmcv
import torch
from mmdet.registry import MODELS
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.structures import InstanceData

from ..errors import InputError
from ..hosts.rle import wants_rle
from ..predict.exported import ExportedDetector, open_file
from ..predict.metadata import OUTSIDE


def use_file(cfg: Config, path: str, runtime: str | None) -> None:
    """Replaces a config's model by an exported file."""
    cfg.model = dict(type='mmdet.ExportedFile', path=path, runtime=runtime)
    cfg.custom_hooks = []  # They act on a model's weights and layers.
    for name, hook in (cfg.get('default_hooks') or {}).items():
        if hook and 'ASAPHook' in str(hook.get('type')):
            cfg.default_hooks[name] = None


def load_for_scoring(path: str, runtime: str | None, threads: int | None) -> ExportedDetector:
    """`open_file`, but it refuses a file whose mAP would be too low to mean anything."""
    detector = open_file(path, runtime, threads)
    if detector.final_score_thr is not None or _format_1_has_final_score_thr(detector):
        raise InputError(
            f'{path} holds final_score_thr, which drops weak detections that mAP counts. '
            'Score a file that was exported without it.'
        )
    return detector


def _format_1_has_final_score_thr(detector: Any) -> bool:
    """Whether a loaded file is of format 1, and applies a threshold that its metadata omits.

    Such a graph, and no other of that format, holds `(row < count) & (score > threshold)`.
    """
    if detector.metadata.format_version != 1:
        return False
    if detector.path.lower().endswith('.pt2'):
        calls = [
            [str(node.target) for node in (call, *call.all_input_nodes)]
            for call in detector.runtime.module.graph.nodes
        ]
        return ['aten.__and__.Tensor', 'aten.lt.Tensor', 'aten.gt.Tensor'] in calls
    try:
        import onnx
    except ImportError:
        return False
    nodes = [own for own in onnx.load(detector.path).graph.node if own.name.startswith(OUTSIDE)]
    kinds = {name: node.op_type for node in nodes for name in node.output}
    calls = [[node.op_type, *(kinds.get(name, '') for name in node.input)] for node in nodes]
    return ['And', 'Less', 'Greater'] in calls


@MODELS.register_module()
class ExportedFile(BaseModel):
    def __init__(self, path: str, runtime: str | None, data_preprocessor: Any = None) -> None:
        super().__init__()
        self.detector = load_for_scoring(path, runtime, None)
        # The wrappers of distributed runs demand a parameter.
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs: Any, data_samples: Any = None, mode: str = 'predict') -> Any:
        """Reads each picture anew: the pipeline has resized its copy, and the file does that."""
        known, own = self.dataset_meta.get('classes') or (), self.detector.classes
        if len(own) > len(known) > 0:
            raise InputError(
                f'{self.detector.path} has {len(own)} classes and the test set {len(known)}. '
                'Give the config that it was exported from.'
            )
        if list(known) != own and sorted(known) == sorted(own):
            raise InputError(
                f"{self.detector.path} has the test set's classes in another order. "
                f'Give the test set metainfo=dict(classes={own}).'
            )
        pictures = [mmcv.imread(sample.img_path) for sample in data_samples]
        for sample, found in zip(data_samples, self.detector(pictures, wants_rle()), strict=True):
            fields = zip(('bboxes', 'scores', 'labels', 'masks'), found, strict=True)
            sample.pred_instances = results = InstanceData()
            for name, rows in fields:
                if rows is not None:
                    results[name] = rows if isinstance(rows, list) else torch.from_numpy(rows)
        return data_samples
