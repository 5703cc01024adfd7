"""Names that the pickles of release 0.1 hold."""

from typing import Any

from ..hosts.mmdet.own_code import OwnCodeMixin
from ..hosts.mmdet.rpn import RPNMixin
from ..hosts.swap import new_module

FastRPNHead = RPNMixin


def new_head(stock: type, mixin: type | None) -> Any:
    return new_module(stock, mixin or OwnCodeMixin)
