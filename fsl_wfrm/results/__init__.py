"""The run log, and the statistics and tables made from it. Nothing here needs torch."""

from fsl_wfrm.results.loading import load_run
from fsl_wfrm.results.run import Run

__all__ = ["Run", "load_run"]
