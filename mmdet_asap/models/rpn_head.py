"""An RPN head whose proposal stage is one compiled call."""

from typing import Any

from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS

from ..errors import InputError
from ..hosts.mmdet import settings_of
from ..hosts.mmdet.mixin import check_stock_methods
from ..hosts.mmdet.rpn import RPNMixin
from ..ops.runtime import build
from ..stages import ProposalSettings


@MODELS.register_module()
class ASAPRPNHead(RPNMixin, RPNHead):
    """RPNHead, with its arguments and weights. The config's `nms.type` chooses the method.

    Where an accelerated RPNHead would run the stock code, this head refuses.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        build.load()  # a failure should come now, and not at the first validation
        self._check_overrides()
        try:
            settings_of(self, self.test_cfg)
        except InputError as error:
            if error.cause != str(error):  # it has a cure
                raise
            raise InputError(
                f'ASAPRPNHead cannot run, as {error}: use the stock RPNHead.'
            ) from None

    def settings_or_warning(self, cfg: Any) -> ProposalSettings:
        self._check_overrides()
        return self.stage_settings(cfg)

    def _check_overrides(self) -> None:
        if type(self).predict_by_feat is not RPNMixin.predict_by_feat:  # it may call them itself
            return
        try:
            check_stock_methods(self, RPNHead, self.bypasses)
        except InputError as error:
            raise InputError(
                f'{error}, which ASAPRPNHead never calls: override predict_by_feat, or inherit '
                'from RPNHead.'
            ) from None


class Plan:
    """A cache that the pickles of release 0.1 hold. It is dropped as they open."""
