"""The networks of "Seeing without Looking" (Pato, Negrinho and Aguiar, CVPR 2020), Table 7.

Shapes: B images, N detections an image with padding, D detections in all.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from mmdet_asap.errors import InputError
from mmdet_asap.ops.arguments import check_fraction
from mmdet_asap.rescoring.base import RescoringNetwork, check_counts
from mmdet_asap.rescoring.batches import Batch, padded_groups

_RNNS = {'GRU': nn.GRU, 'LSTM': nn.LSTM}
_QUERIES_AT_ONCE = 1024


class ContextualRescorer(RescoringNetwork):
    """An RNN over an image's detections, self-attention over its states, and a regressor.

    Args:
        rnn: 'GRU', 'LSTM', or None for one linear layer with bilinear attention.
        shuffle: the chance that training shows an image's detections in random order.
    """

    def __init__(
        self,
        num_classes: int,
        rnn: str | None = 'GRU',
        bidirectional: bool = True,
        attention: bool = True,
        hidden_size: int = 256,
        num_layers: int = 3,
        shuffle: float = 0.75,
    ) -> None:
        super().__init__()
        check_counts(num_classes=num_classes, hidden_size=hidden_size, num_layers=num_layers)
        check_fraction('shuffle', shuffle)
        if rnn is not None and rnn not in _RNNS:
            raise InputError(f"model.rnn is {rnn!r}. Choose 'GRU', 'LSTM' or None.")
        if rnn is None and not attention:
            raise InputError('With model.rnn=None only attention sees context. Turn it on.')
        self.num_classes, self.attention, self.shuffle = num_classes, attention, shuffle
        self.encoder: nn.Module
        self.query: nn.Module
        if rnn is None:
            width = hidden_size
            self.encoder = nn.Sequential(nn.Linear(num_classes + 5, width), nn.ReLU())
            self.query, self.scale = nn.Linear(width, width, bias=False), 1.0
        else:
            width = hidden_size * (2 if bidirectional else 1)
            self.encoder = _RNNS[rnn](
                num_classes + 5, hidden_size, num_layers, bidirectional=bidirectional
            )
            self.query, self.scale = nn.Identity(), width**-0.5
        output = nn.Linear(80, 1)
        # Most targets are 0. From a score of 0.5, Adam overshoots to where the sigmoid is flat.
        nn.init.constant_(output.bias, -2.2)
        self.regressor = nn.Sequential(
            nn.Linear(width * (2 if attention else 1), 128),
            nn.ReLU(),
            nn.Linear(128, 80),
            nn.ReLU(),
            output,
        )

    def logits(self, batch: Batch) -> Tensor:
        logits = batch.scores.new_zeros(len(batch.scores), 1)
        for rows, mask in padded_groups(batch.counts):
            if self.training:
                rows = _shuffled(rows, mask, self.shuffle)
            inputs = self._inputs(batch.boxes[rows], batch.scores[rows], batch.labels[rows])
            states = self._with_context(self._encode(inputs, mask), mask)
            logits[rows[mask]] = self.regressor(states[mask]).to(logits.dtype)
        return logits

    def padded_logits(self, batch: Batch, real: Tensor) -> Tensor:
        inputs = self._inputs(*batch[:3])
        is_rnn = isinstance(self.encoder, nn.RNNBase)
        states = _run_padded(self.encoder, inputs, real) if is_rnn else self.encoder(inputs)
        return self.regressor(self._with_context(states, real))

    def losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits[:, 0].sigmoid() - targets).square()

    def _inputs(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> Tensor:
        classes = labels[:, :, None] == torch.arange(self.num_classes, device=labels.device)
        return torch.cat([scores[:, :, None], classes.to(scores.dtype), boxes], dim=2)

    def _with_context(self, states: Tensor, mask: Tensor) -> Tensor:
        return torch.cat([states, self._attend(states, mask)], dim=2) if self.attention else states

    def _encode(self, inputs: Tensor, mask: Tensor) -> Tensor:
        if not isinstance(self.encoder, nn.RNNBase):
            return self.encoder(inputs)
        packed = pack_padded_sequence(inputs, mask.sum(1).cpu(), batch_first=True)
        return pad_packed_sequence(self.encoder(packed)[0], batch_first=True)[0]

    def _attend(self, states: Tensor, mask: Tensor) -> Tensor:
        def attend(queries: Tensor) -> Tensor:
            affinity = (queries @ states.mT).masked_fill(~mask[:, None], -torch.inf)
            return affinity.softmax(2) @ states

        parts = (self.query(states) * self.scale).split(_QUERIES_AT_ONCE, dim=1)
        if len(parts) > 1 and torch.is_grad_enabled():
            # Autograd would keep a weight for every pair of detections.
            return torch.cat([checkpoint(attend, part, use_reentrant=False) for part in parts], 1)
        return torch.cat([attend(part) for part in parts], dim=1)


def _run_padded(rnn: Any, inputs: Tensor, real: Tensor) -> Tensor:
    """Runs an RNN with `pack_padded_sequence`'s result, but in a form that can be exported.

    The backward direction runs forwards over reversed rows, so that the padding is always last.
    """
    places = torch.arange(real.shape[1], device=real.device)
    backwards = torch.where(real, real.sum(1, keepdim=True) - 1 - places, places)[:, :, None]
    start = inputs.new_zeros(1, inputs.shape[0], rnn.hidden_size)
    op: Any = torch.lstm if rnn.mode == 'LSTM' else torch.gru
    state = (start, start) if rnn.mode == 'LSTM' else start
    one_layer = True, 1, 0.0, False, False, False  # with biases, and no dropout or other option

    def run(rows: Tensor, weights: list[Tensor]) -> Tensor:
        return op(rows.transpose(0, 1), state, weights, *one_layer)[0].transpose(0, 1)

    def turned(rows: Tensor) -> Tensor:
        return rows.gather(1, backwards.expand_as(rows))

    weights = iter(rnn.all_weights)
    for _ in range(rnn.num_layers):
        states = [run(inputs, next(weights))]
        if rnn.bidirectional:
            states.append(turned(run(turned(inputs), next(weights))))
        inputs = torch.cat(states, dim=2)
    return inputs


def _shuffled(rows: Tensor, mask: Tensor, chance: float) -> Tensor:
    """Shuffles some images' rows, leaving the padding last."""
    chosen = torch.rand(len(rows), 1, device=rows.device) < chance
    keys = torch.rand(rows.shape, device=rows.device) * chosen + ~mask
    return rows.gather(1, keys.argsort(dim=1, stable=True))
