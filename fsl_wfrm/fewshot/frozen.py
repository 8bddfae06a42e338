"""One unadapted pass of each image, which all the methods without an adapter share."""

import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.backbones.taps import Tap, tap_widths, tapped
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import Fitted, fit_frozen
from fsl_wfrm.fewshot.methods.instant import Instant, instant_taps
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.fewshot.methods.names import InstantWithNames
from fsl_wfrm.fewshot.methods.zeroshot import NamedHead


class FrozenPass:
    """A row of its features is the encoder's own feature, and then any taps for `instant`."""

    def __init__(self, encoder: Encoder, with_taps: bool, max_memory: int | None = None) -> None:
        self.encoder, self.max_memory = encoder, max_memory
        self.taps = instant_taps(encoder.depth) if with_taps else ()
        self.widths = tap_widths(encoder, self.taps)
        self.columns = encoder.width + sum(self.widths)

    def encode(self, images: Tensor) -> Tensor:
        """[B, columns], on the CPU."""
        taps = (Tap("unscaled"), *self.taps) if self.taps else ()
        chunking = Chunking.plan(self.encoder, UNADAPTED, self.max_memory)
        return chunking.map(lambda chunk: tapped(self.encoder, taps, chunk), images).cpu()

    def embeddings(self, features: Tensor) -> Tensor:
        return features[:, : self.encoder.width]

    def tapped(self, features: Tensor) -> Tensor:
        return features[:, self.encoder.width :]

    def read_by(self, fitted: Fitted, features: Tensor) -> Tensor:
        """What the readout of a method without an adapter takes."""
        if not fitted.taps:
            return self.embeddings(features)
        if fitted.taps == self.taps:
            return self.tapped(features)
        return F.normalize(self.embeddings(features))

    def fit(
        self,
        method: Method,
        support: Tensor,
        labels: Tensor,
        seed: int = 0,
        names: Tensor | None = None,
    ) -> Fitted:
        """A method without an adapter. `names` are the classes' embeddings, if it reads them."""
        head, taps = method.head, self.tapped(support)
        if isinstance(head, NamedHead):
            assert names is not None
            readout = head.fit(F.normalize(self.embeddings(support)), labels, names)
            return Fitted(UNADAPTED, readout, taps=(Tap("feature"),))
        if not isinstance(head, Instant):
            return fit_frozen(method, self.embeddings(support), labels, seed)
        solution = head.fit(taps, self.widths, labels)
        if isinstance(head, InstantWithNames):
            assert names is not None
            solution = head.with_names(solution, taps, names)
        return Fitted(UNADAPTED, solution.readout(), taps=self.taps)
