"""One unadapted pass of each image, which all the methods without an adapter share."""

from collections.abc import Callable

from torch import Tensor

from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.backbones.encoder import Encoder
from fsl_wfrm.backbones.taps import Tap, tap_widths
from fsl_wfrm.fewshot.finetune import Fitted, encode, fit_frozen
from fsl_wfrm.fewshot.methods.instant import Instant, Solution, instant_taps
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
        return encode(self.encoder, images, max_memory=self.max_memory, taps=taps).cpu()

    def read_by(self, method: Method, features: Tensor) -> Tensor:
        """The columns that this method's readout takes."""
        width = self.encoder.width
        return features[:, width:] if isinstance(method.head, Instant) else features[:, :width]

    def fit(
        self,
        method: Method,
        features: Tensor,
        labels: Tensor,
        seed: int = 0,
        on_step: Callable[[], None] = lambda: None,
        identities: Tensor | None = None,
    ) -> Fitted:
        own = self.read_by(method, features)
        if not isinstance(method.head, Instant):
            return fit_frozen(method, own, labels, seed, on_step)
        solution = Solution(method.head, own, self.widths, labels, identities)
        return Fitted(UNADAPTED, solution.readout(), taps=self.taps)
