"""CoOp's split_zhou_NAME.json: rows of an image's path, label and class name, for each split."""

import json
from pathlib import Path

from fsl_wfrm.episodes.convert.source import Images, Source, parsing
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.classfolders import SPLITS
from fsl_wfrm.images.folders import File, Folder, open_folder
from fsl_wfrm.images.labelled import require_two_classes
from fsl_wfrm.images.names import tidy


def read_split_file(path: Path, name: str) -> Source:
    with parsing(path):
        content = json.loads(path.read_bytes())
        rows = [
            (split, str(image), int(label), tidy(str(title)))
            for split in SPLITS
            for image, label, title in content.get(split, ())
        ]
    titles = _class_names(path, {(label, title) for _, _, label, title in rows})
    require_two_classes(path, titles)

    root, listed = _image_folder(path, rows[0][1]), dict[str, str]()
    files: dict[str, list[File]] = {title: [] for title in titles}
    image_splits = {title: dict.fromkeys(SPLITS, 0) for title in titles}
    for split, image, _, title in rows:
        if listed.setdefault(image, split) != split:
            raise InputError(f"{path} has {image} in {listed[image]} and in {split}. Keep one.")
        if (file := root.file(image)) is None:
            raise InputError(f"{root.name} lacks {image}, which {path.name} lists. Restore it.")
        files[title].append(file)
        image_splits[title][split] += 1
    classes = tuple(ClassSpec(title, 0) for title in titles)
    spec = DatasetSpec(name, classes, image_splits=image_splits)
    return Source(spec, lambda entry: Images.of_files(lambda: files[entry.name]))


def _class_names(path: Path, pairs: set[tuple[int, str]]) -> list[str]:
    """In the order of their labels."""
    labels, titles = [label for label, _ in sorted(pairs)], [title for _, title in sorted(pairs)]
    clashes = [
        f"{label}: {title}"
        for label, title in zip(labels, titles, strict=True)
        if labels.count(label) > 1 or titles.count(title) > 1
    ]
    if clashes:
        raise InputError(
            f"{path} has the classes {quoted(clashes[:4])}. Give each label one name of its own."
        )
    return titles


def _image_folder(path: Path, image: str) -> Folder:
    """Each dataset has its own name for it, such as images, jpg or 101_ObjectCategories."""
    beside = open_folder(path.parent)
    found = [folder for folder in (beside, *beside.folders().values()) if folder.file(image)]
    if not found:
        raise InputError(
            f"{path.name} lists {image}, which is neither in {beside.name} nor in a folder there. "
            "Put the file beside the dataset's folder of images."
        )
    if len(found) > 1:
        raise InputError(
            f"{path.name} lists {image}, which is in {found[0].name} and in {found[1].name}. Move "
            "one of them away."
        )
    return found[0]
