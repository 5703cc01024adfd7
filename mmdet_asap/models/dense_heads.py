"""Names that the pickles of release 0.1 hold."""

from ..hosts.mmdet.dense_heads import DenseHeadMixin, GFLMixin, TOODMixin, YOLOXMixin

FastDenseHead = DenseHeadMixin
FastGFLHead = GFLMixin
FastTOODHead = TOODMixin
FastYOLOXHead = YOLOXMixin
