"""An extractor with linear heads: one for all sources, or one for each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.extractor import Features
from fsl_wfrm.dg.network.frozen import Encoded
from fsl_wfrm.runtime.devices import own_random_stream


class Network(nn.Module):
    """Calling it gives [B, width] features of images between 0 and 1."""

    def __init__(
        self,
        extractor: Features | Encoded,
        ways: Sequence[int],
        dropout: float = 0.0,
        freeze_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.extractor, self.ways = extractor, tuple(ways)
        self.dropout, self.freeze_batch_norm = dropout, freeze_batch_norm
        self.heads = nn.ModuleList(nn.Linear(extractor.width, way) for way in ways)
        self.heads.to(extractor.mean)

    @property
    def device(self) -> torch.device:
        return self.extractor.mean.device

    @property
    def width(self) -> int:
        return self.extractor.width

    def forward(self, images: Tensor) -> Tensor:
        features = self.extractor(self.extractor.normalise(images))
        return F.dropout(features, self.dropout, self.training)

    def head(self, source: int) -> nn.Linear:
        head = self.heads[source if len(self.heads) > 1 else 0]
        assert isinstance(head, nn.Linear)
        return head

    def cross_entropies(self, features: Tensor, batch: Batch) -> Tensor:
        """The mean loss of each of the batch's sources."""
        parts = (rows.split(batch.sizes) for rows in (features, batch.labels))
        own = zip(batch.sources, *parts, strict=True)
        return torch.stack([F.cross_entropy(self.head(i)(h), labels) for i, h, labels in own])

    def class_numbers(self, batch: Batch) -> Tensor:
        """On the CPU, labels that are equal only within a class, even if sources have their own."""
        if len(self.ways) == 1:
            return batch.host_labels
        return batch.host_labels + max(self.ways) * batch.labelled_by_source().host_labels

    def plain_loss(self, batch: Batch) -> Tensor:
        """Unperturbed, with every source weighing the same."""
        return self.cross_entropies(self(batch.images), batch).mean()

    def trainable(self) -> dict[str, nn.Parameter]:
        """The extractor's parameters that are not frozen, by their names in this network."""
        parameters = self.extractor.named_parameters(prefix="extractor")
        return {name: parameter for name, parameter in parameters if parameter.requires_grad}

    @torch.no_grad()
    def weight_norm(self) -> Tensor:
        """Of all the heads' weights, without their biases."""
        squares = [self.head(i).weight.square().sum() for i in range(len(self.heads))]
        return torch.stack(squares).sum().sqrt()

    def train(self, mode: bool = True) -> Self:
        """Batch normalisation that is frozen, or lies in a frozen part, keeps its statistics."""
        super().train(mode)
        for norm in self._norms():
            if self.freeze_batch_norm or (norm.affine and not norm.weight.requires_grad):
                norm.eval()
        return self

    @contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """For a second pass in one step, which must not count in the running statistics."""
        tracking = [norm for norm in self._norms() if norm.track_running_stats]
        for norm in tracking:
            norm.track_running_stats = False
        try:
            yield
        finally:
            for norm in tracking:
                norm.track_running_stats = True

    @torch.no_grad()
    def recompute_statistics(self, batches: Iterable[Batch]) -> None:
        """Replace the running statistics that are not frozen with their mean over `batches`."""
        momenta = {norm: norm.momentum for norm in self.train()._norms() if norm.training}
        for count, batch in enumerate(batches if momenta else (), start=1):
            for norm in momenta:
                norm.momentum = 1 / count
            self(batch.images)
        for norm, momentum in momenta.items():
            norm.momentum = momentum

    def rewinding(self) -> AbstractContextManager[None]:
        """The pass after this block draws the dropout masks that the pass inside it drew."""
        return own_random_stream(self.device)

    def _norms(self) -> Iterator[_BatchNorm]:
        return (module for module in self.modules() if isinstance(module, _BatchNorm))
