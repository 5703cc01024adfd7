"""`Exporter` writes one detector as files of any format and precision, and checks each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config

from ..engine.checkpoints import load_weights
from ..engine.models import class_names
from ..errors import InputError
from ..files import StrPath, replacing
from ..layers import check_network
from ..predict.exported import graph_inputs, open_file
from ..predict.pictures import read_picture
from ..predict.resizing import Pair
from ..predict.runtimes import runtimes_for
from . import writing
from .check import find_difference
from .configs import describe, resize_rule
from .graph import Graph


class Exporter:
    """Raises InputError at once for a model or a test pipeline that export does not cover.

    Args:
        model: the config's detector, accelerated but without `network`.
        size: the one height and width that the graph takes. None: as the pipeline resizes.
    """

    def __init__(self, model: Any, cfg: Config, size: Pair | None = None) -> None:
        self.graph, self.cfg = Graph(model), cfg
        rule = resize_rule(cfg, model.data_preprocessor.pad_size_divisor, size)
        self.metadata = describe(self.graph, rule, [])
        self._program: Any = None
        self._checked: dict[str, Any] = {}  # for each format, the ONNX model or the torch program

    def check_format(self, path: StrPath, network: str) -> None:
        """Raises if this file cannot be written here. It needs no weights."""
        runtimes_for(path)
        check_network(network)
        writing.check_format(self.graph, Path(path).suffix.lower(), network)

    def load_weights(self, checkpoint: str) -> None:
        self.name_classes(load_weights(self.graph.model, checkpoint))

    def name_classes(self, checkpoint: Mapping[str, Any]) -> None:
        """Takes the checkpoint's names, or else the config's. Thresholds may go by name."""
        model, count = self.graph.model, self.graph.heads.classes
        model.dataset_meta = dict(classes=(names := class_names(self.cfg, checkpoint, count)))
        classes = [str(name) for name in names or range(count)]
        self.graph.final_scores.match_classes(model)
        self.metadata = describe(self.graph, self.metadata.resize, classes)
        self._program, self._checked = None, {}

    def write(self, path: StrPath, network: str, pictures: Sequence[StrPath]) -> None:
        """Writes a file, or raises and leaves an earlier one as it was.

        The fp32 graph is first checked on the first picture, once for each format. An .onnx file
        in int8 is calibrated on all the pictures.
        """
        with self.writing(path, network, pictures):
            pass

    @contextmanager
    def writing(self, path: StrPath, network: str, pictures: Sequence[StrPath]) -> Iterator[Path]:
        """As `write`, but it yields the new file, which takes its place if the block succeeds."""
        self.check_format(path, network)
        if not self.metadata.classes:  # The model came with its weights.
            self.name_classes({})
        suffix = Path(path).suffix.lower()
        with replacing(path) as scratch:
            if is_new := suffix not in self._checked:
                self._checked[suffix] = self._prove(scratch, read_picture(pictures[0]))
            model = self._checked[suffix]
            if (suffix, network) == ('.onnx', 'int8'):
                from .int8 import quantize

                model = quantize(model, pictures, self._inputs)
            if network != 'fp32' or not is_new:
                self._save(model, network, scratch)
            yield scratch

    def _inputs(self, file: StrPath) -> list[np.ndarray]:
        return graph_inputs(self.metadata, [read_picture(file)])

    def _prove(self, path: Path, picture: np.ndarray) -> Any:
        """Writes the fp32 file, for one image at a time if it is wrong for batches."""
        try:
            return self._write_and_check(path, picture)
        except InputError:
            if self.metadata.batch_size:
                raise
        # A layer may turn the batch size into a constant as it is traced.
        before = self.metadata, self._program, self._checked
        self.metadata, self._program, self._checked = replace(self.metadata, batch_size=1), None, {}
        try:
            return self._write_and_check(path, picture)
        except BaseException:
            self.metadata, self._program, self._checked = before
            raise

    def _write_and_check(self, path: Path, picture: np.ndarray) -> Any:
        model = self._program = self._program or writing.trace(self.graph, self.metadata)
        if path.suffix.lower() == '.onnx':
            model = writing.onnx_model(model, self.graph, self.metadata)
        self._save(model, 'fp32', path)
        if difference := find_difference(self.graph.model, open_file(path), picture):
            hint = 'Check that no layer is random or reads a tensor as a Python number'
            if not (rule := self.metadata.resize).size:
                hint = f'If the layers depend on the size, give {writing.size_advice(rule)}'
            raise InputError(f'The file was not saved, as {difference}. {hint}.')
        return model

    def _save(self, model: Any, network: str, path: Path) -> None:
        metadata = replace(self.metadata, network=network)
        if path.suffix.lower() == '.pt2':
            path.write_bytes(writing.pt2_bytes(model, self.graph, metadata))
        else:
            runtime = 'onnxruntime' if network == 'fp32' else 'openvino'
            path.write_bytes(writing.onnx_bytes(model, replace(metadata, runtime=runtime)))
