"""Contextual rescoring: a small network reads an image's final detections and rescores them."""

from mmdet_asap.rescoring.contextual import ContextualRescorer
from mmdet_asap.rescoring.detector import attach_rescorer, attach_thresholds
from mmdet_asap.rescoring.pairwise import PairwiseRescorer

__all__ = ['ContextualRescorer', 'PairwiseRescorer', 'attach_rescorer', 'attach_thresholds']
