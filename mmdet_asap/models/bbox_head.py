"""A name that the pickles of release 0.1 hold."""

from ..hosts.mmdet.box_head import BoxHeadMixin

FastBBoxHead = BoxHeadMixin
