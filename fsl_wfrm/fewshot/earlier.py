"""A run that began before DIPA or P>M>F was corrected goes on as it began.

Its finished episodes are of the earlier form, and a row must not mix the two.
"""

import logging
from dataclasses import replace
from pathlib import Path

from fsl_wfrm.fewshot.methods.choosing import Choice
from fsl_wfrm.fewshot.methods.heads import ProxyAnchor
from fsl_wfrm.results.manifest import FILE_NAME, Manifest

logger = logging.getLogger(__name__)


def rows_as_begun(rows: dict[str, Choice], folder: Path) -> dict[str, Choice]:
    """New values of a sweep follow the rows that are already there."""
    if not (folder / FILE_NAME).is_file():
        return rows
    stored, begun = Manifest.read(folder).methods, {}
    for name, row in rows.items():
        earlier = _earlier(row)
        parts = earlier.describe()
        if earlier != row and any(
            _base(known) == _base(name)
            and all(own.get(k) == parts.get(k) for k in ("head", "views"))
            for known, own in stored.items()
        ):
            begun[name] = earlier
    for base in dict.fromkeys(map(_base, begun)):
        logger.warning(
            "%s began with an earlier form of %s, and goes on with it. Another --out gets today's.",
            *(folder, base),
        )
    return rows | begun


def _earlier(row: Choice) -> Choice:
    head, views = row.method.head, row.method.views
    if isinstance(head, ProxyAnchor) and head.unit_features:
        method = replace(row.method, head=replace(head, unit_features=False))
        row = Choice(method, row.has_paper_rate)
    if views and (views.flip, views.skip) == (0.5, 0.1):
        row = replace(row, method=replace(row.method, views=replace(views, flip=0, skip=0)))
    return row


def _base(name: str) -> str:
    return name.partition("@")[0]
