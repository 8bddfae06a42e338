"""One unadapted pass of each image, which all the methods without an adapter share."""

from torch import Tensor

from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.backbones.taps import Tap, tap_widths, tapped
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.finetune import Fitted, fit_frozen
from fsl_wfrm.fewshot.methods.instant import Instant, instant_taps
from fsl_wfrm.fewshot.methods.method import Method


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

    def fit(
        self, method: Method, support: Tensor, labels: Tensor, queries: Tensor, seed: int = 0
    ) -> tuple[Fitted, Tensor]:
        """What a method without an adapter learns, and the columns of the queries that it reads."""
        if isinstance(method.head, Instant):
            readout = method.head.fit(self.tapped(support), self.widths, labels).readout()
            return Fitted(UNADAPTED, readout, taps=self.taps), self.tapped(queries)
        return fit_frozen(method, self.embeddings(support), labels, seed), self.embeddings(queries)
