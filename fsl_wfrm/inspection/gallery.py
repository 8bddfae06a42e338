"""Moved to pages.py."""

from typing import Any

import torch

from fsl_wfrm.inspection import pages
from fsl_wfrm.inspection.explain import heat_map
from fsl_wfrm.inspection.pages import Gallery

__all__ = ["Gallery", "write_predictions"]


def write_predictions(*arguments: Any, **options: Any) -> None:
    def heat(pixels: Any) -> Any:
        return heat_map(arguments[5], torch.tensor(pixels)).numpy()

    if len(arguments) > 5 and arguments[5] is not None:
        pages.write_predictions(*arguments[:5], heat, *arguments[6:])  # type: ignore[call-arg]
    else:
        pages.write_predictions(*arguments, **options)
