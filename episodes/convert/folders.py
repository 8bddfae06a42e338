"""A user's class folders, alone or inside train, val and test folders, or a list."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from fsl_wfrm.episodes.convert.source import Images, Source
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.images.classfolders import SPLITS, ClassFolders, class_folders, split_folders, unwrap
from fsl_wfrm.images.folders import Folder
from fsl_wfrm.images.labelled import read_labelled, require_two_classes

logger = logging.getLogger(__name__)


def read_folders(root: Folder, name: str, split_of: Callable[[str], str] | None = None) -> Source:
    """All in the test split, unless `split_of` or folders of different classes say otherwise."""
    root = unwrap(root)
    folders: dict[str, list[ClassFolders]] = {}
    splits = {}
    for split, parent in (split_folders(root) or {"test": root}).items():
        for label, folder in class_folders(parent).items():
            folders.setdefault(label, []).append(folder)
            splits[label] = split
    require_two_classes(root.name, list(folders))
    if split_of is not None:
        splits = {c: split for split in SPLITS for c in sorted(folders) if split_of(c) == split}
    elif any(len(parts) > 1 for parts in folders.values()):
        logger.warning(
            "The split folders of %s share classes, but few-shot splits cannot. Each class's "
            "images are pooled, and all go in the test split.",
            root.name,
        )
        splits = dict.fromkeys(sorted(folders), "test")

    def images(entry: ClassSpec) -> Images:
        return Images.of_files(lambda: (f for part in folders[entry.name] for f in part.images()))

    classes = tuple(ClassSpec(label, 0, split) for label, split in splits.items())
    return Source(DatasetSpec(name, classes), images)


def read_listed(path: Path, name: str, columns: str | Sequence[str | int] | None) -> Source:
    files = read_labelled(path, columns=columns).by_class()
    require_two_classes(path, list(files))
    spec = DatasetSpec(name, tuple(ClassSpec(label, 0) for label in files))
    return Source(spec, lambda entry: Images.of_files(lambda: files[entry.name]))
