"""Moved to pages.py."""

from fsl_wfrm.inspection.pages import write_scores

__all__ = ["write_scores"]
