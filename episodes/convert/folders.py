"""A user's class folders, alone or inside train, val and test folders, or a list."""

from collections.abc import Callable, Sequence
from pathlib import Path

from fsl_wfrm.episodes.convert.source import Images, Source
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.images.classfolders import SPLITS, ClassFolders, class_folders, split_folders, unwrap
from fsl_wfrm.images.folders import Folder
from fsl_wfrm.images.labelled import read_labelled, require_two_classes


def read_folders(root: Folder, name: str, split_of: Callable[[str], str] | None = None) -> Source:
    """All in the test split, unless `split_of` or folders of different classes say otherwise."""
    root = unwrap(root)
    folders: dict[str, dict[str, ClassFolders]] = {}
    splits, image_splits = {}, {}
    for split, parent in (split_folders(root) or {"test": root}).items():
        for label, folder in class_folders(parent).items():
            folders.setdefault(label, {})[split] = folder
            splits[label] = split
    require_two_classes(root.name, list(folders))
    if split_of is not None:
        splits = {c: split for split in SPLITS for c in sorted(folders) if split_of(c) == split}
    elif any(len(parts) > 1 for parts in folders.values()):
        splits = dict.fromkeys(sorted(folders), "test")
        for label in splits:
            counts = {split: len(list(part.images())) for split, part in folders[label].items()}
            image_splits[label] = dict.fromkeys(SPLITS, 0) | counts

    def images(entry: ClassSpec) -> Images:
        parts = folders[entry.name].values()
        return Images.of_files(lambda: (file for part in parts for file in part.images()))

    classes = tuple(ClassSpec(label, 0, split) for label, split in splits.items())
    return Source(DatasetSpec(name, classes, image_splits=image_splits), images)


def read_listed(path: Path, name: str, columns: str | Sequence[str | int] | None) -> Source:
    files = read_labelled(path, columns=columns).by_class()
    require_two_classes(path, list(files))
    spec = DatasetSpec(name, tuple(ClassSpec(label, 0) for label in files))
    return Source(spec, lambda entry: Images.of_files(lambda: files[entry.name]))
