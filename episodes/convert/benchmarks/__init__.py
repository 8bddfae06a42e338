"""The few-shot benchmarks other than Meta-Dataset, in the forms in which they are shared."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fsl_wfrm.episodes.convert.benchmarks import arrays, splitlists, tables
from fsl_wfrm.episodes.convert.benchmarks.standards import EUROSAT, STANDARDS
from fsl_wfrm.episodes.convert.folders import read_folders
from fsl_wfrm.episodes.convert.source import Source
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.classfolders import SPLITS, unwrap
from fsl_wfrm.images.folders import Folder

Reader = Callable[[], Source]


@dataclass(frozen=True)
class Form:
    reader: Callable[[Folder], Reader | None]
    """Gives a reader if the folder is in this layout. It only glances, since most are not."""
    proof: Callable[[Folder], bool] = lambda root: True
    """For a layout that other data has too: whether it is the benchmark, if nobody says so."""
    gives_way: bool = False
    """Whether a source that also reads as plain class folders is read as those."""


def _split_folders(is_standard: Callable[[set[str]], bool]) -> Form:
    """Only the test classes tell these from a user's own train, val and test folders."""

    def reader(root: Folder) -> Reader | None:
        if (test := root.folder("test")) and is_standard(set(test.folders())):
            return lambda: read_folders(root, "")
        return None

    return Form(reader, gives_way=True)


def _pickled(pattern: str, names: arrays.Names | None = None, **others: str) -> Form:
    paths = {split: pattern.format(others.get(split, split)) for split in SPLITS}
    return Form(arrays.pickled(paths, names), gives_way=True)


def _are_160_synsets(names: set[str]) -> bool:
    return len(names) == 160 and all(re.fullmatch(r"n\d{8}", name) for name in names)


def _crop_disease(root: Folder) -> Reader | None:
    """Classes are named as in "Apple___Black_rot". The benchmark leaves out `dataset/test`."""
    if (train := root.folder("dataset/train")) is None:
        return None
    is_whole = sum("___" in name for name in train.folders()) == 38
    return (lambda: read_folders(train, "")) if is_whole else None


def _eurosat(root: Folder) -> Reader | None:
    if (tiles := root.folder("2750")) and EUROSAT.intersection(tiles.folders()):
        return lambda: read_folders(tiles, "")
    return None


# Where a folder has a dataset in several forms, the first is read.
BENCHMARKS: dict[str, tuple[Form, ...]] = {
    "mini_imagenet": (
        Form(tables.mini_imagenet, tables.lists_mini_imagenet),
        Form(splitlists.r2d2("ravi-larochelle")),
        _split_folders(lambda names: names == STANDARDS["mini_imagenet"].held_out["test"]),
        _pickled("mini-imagenet-cache-{}.pkl"),
        _pickled("miniImageNet_category_split_{}.pickle", train="train_phase_train"),
    ),
    "tiered_imagenet": (
        Form(splitlists.tiered, splitlists.has_tiered_groups),
        Form(splitlists.easyfsl, splitlists.has_tiered_roots),
        _split_folders(_are_160_synsets),
        Form(arrays.tiered, arrays.has_tiered_labels, gives_way=True),
    ),
    "cifar_fs": (
        Form(splitlists.r2d2("bertinetto")),
        _split_folders(lambda names: names == STANDARDS["cifar_fs"].held_out["test"]),
        _pickled("CIFAR_FS_{}.pickle", arrays.cifar_names),
    ),
    "crop_disease": (Form(_crop_disease, gives_way=True),),
    "eurosat": (Form(_eurosat, gives_way=True),),
    "isic": (Form(tables.isic),),
    "chestx": (Form(tables.chestx),),
    "meta_album": (Form(tables.meta_album, tables.has_album_columns),),
}


def find_benchmarks(root: Folder) -> Iterator[tuple[str, Reader, Form]]:
    """Each benchmark whose files lie in `root`: its usual name, a reader, and its form."""
    for benchmark, forms in BENCHMARKS.items():
        for form in forms:
            if (read := form.reader(root)) and form.proof(root):
                name = store_name(benchmark, root)
                yield name, _checked(read, benchmark, name), form
                break


def as_benchmark(benchmark: str, root: Folder) -> Reader:
    """For a copy that was not recognised, but that the user says is this benchmark."""
    name, level = store_name(benchmark, root), [root]
    while len(level) == 1:
        for form in BENCHMARKS[benchmark]:
            if read := form.reader(level[0]):
                return _checked(read, benchmark, name)
        level = list(level[0].folders().values())
    return _checked(partial(_from_class_folders, benchmark, unwrap(root)), benchmark, name)


def _from_class_folders(benchmark: str, root: Folder) -> Source:
    standard = STANDARDS[benchmark]
    if benchmark == "crop_disease":
        root = root.folder("train") or root
    try:
        return read_folders(root, "", standard.split_of if standard.held_out else None)
    except InputError as error:
        raise InputError(
            f'{root.name} is in none of the layouts of "{benchmark}" that docs/data.md lists, '
            f"so it was read as class folders. {error}"
        ) from error


def store_name(benchmark: str, root: Folder) -> str:
    """Meta-Album is many datasets, which only their folders tell apart, as in BRD_Mini."""
    if benchmark != "meta_album":
        return benchmark
    own = Path(root.name).resolve().name if root.own_name == ".." else root.own_name
    return "_".join([benchmark, *re.findall(r"[^\W_]+", own.lower().removesuffix(".zip"))])


def _checked(read: Reader, benchmark: str, name: str) -> Reader:
    def checked() -> Source:
        source = read()
        return replace(
            source,
            spec=replace(source.spec, name=name),
            check=lambda classes, split: STANDARDS[benchmark].differences(classes),
        )

    return checked
