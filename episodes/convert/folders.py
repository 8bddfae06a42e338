"""Class folders, alone or inside train, val and test folders."""

import logging

from fsl_wfrm.episodes.files import File, Folder
from fsl_wfrm.episodes.support import (
    LabelledClass,
    class_folders,
    require_two_classes,
    split_folders,
    unwrap,
)

logger = logging.getLogger(__name__)


def classes(root: Folder) -> list[LabelledClass]:
    """All in the test split, unless split folders hold different classes."""
    root = unwrap(root)
    splits = split_folders(root) or {"test": root}
    found = [entry for split, folder in splits.items() for entry in class_folders(folder, split)]
    pooled: dict[str, tuple[File, ...]] = {}
    for entry in found:
        pooled[entry.name] = pooled.get(entry.name, ()) + entry.files
    require_two_classes(root.name, list(pooled))
    if len(pooled) == len(found):
        return found
    logger.warning(
        "The split folders of %s share classes, but few-shot splits cannot. Each class's images "
        "are pooled, and all go in the test split.",
        root.name,
    )
    return [LabelledClass(name, files) for name, files in sorted(pooled.items())]
