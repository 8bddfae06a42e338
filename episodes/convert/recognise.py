"""Finding the standard datasets in a folder, in whichever form they come."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from fsl_wfrm.episodes.convert import pmf, tfrecords
from fsl_wfrm.episodes.convert.benchmarks import (
    BENCHMARKS,
    Reader,
    as_benchmark,
    find_benchmarks,
    store_name,
)
from fsl_wfrm.episodes.convert.benchmarks.common import IMAGE_FOLDERS
from fsl_wfrm.episodes.convert.raw import LAYOUTS
from fsl_wfrm.episodes.convert.raw.class_trees import is_imagenet
from fsl_wfrm.episodes.convert.source import Source, parsing
from fsl_wfrm.episodes.convert.specs import Specs, parse_spec
from fsl_wfrm.episodes.spec import DatasetSpec
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.classfolders import unwrap
from fsl_wfrm.images.folders import File, Folder, open_folder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Found:
    dataset: str
    where: str
    read: Callable[[Specs], Source]
    is_guess: bool = False
    """Whether a user's own files could look like this."""
    is_benchmark: bool = False
    """Whether it is one of the benchmarks other than Meta-Dataset."""
    gives_way: bool = False
    """Whether a source that holds only this, and also reads as class folders, is read as those."""

    def is_named(self, name: str) -> bool:
        return self.dataset == name or (self.is_benchmark and self.dataset.startswith(name))


def find_datasets(root: Folder, *, benchmarks: bool = True) -> list[Found]:
    """The datasets whose files lie in `root`, and those in its subfolders and zip archives."""
    while True:
        here = _recognise(root, benchmarks)
        if any(not found.is_guess or found.dataset == "ilsvrc_2012" for found in here):
            return here  # The whole folder is that dataset's.
        children, archives = root.folders(), set()
        for name, file in root.files():
            if name.lower().endswith(".zip") and Path(file.name).is_file():
                try:
                    children[name] = open_folder(Path(file.name))
                    archives.add(name)
                except InputError as error:
                    logger.warning("Leaving out an archive. %s", error)
        if here or len(children) != 1:
            break
        (root,) = children.values()

    if any(found.is_benchmark for found in here):  # Its images may be the whole of ImageNet.
        children = {name: child for name, child in children.items() if name not in IMAGE_FOLDERS}
    inside = {name: _recognise_wrapped(child, benchmarks) for name, child in children.items()}
    unpacked = {found.dataset for name in inside.keys() - archives for found in inside[name]}
    taken = {found.dataset for found in here}
    below = [
        found
        for name in inside
        for found in inside[name]
        if found.dataset not in taken and not (name in archives and found.dataset in unpacked)
    ]
    # Any dataset but MNIST may have folders of its own, which are not left out.
    rest = [name for name in inside if not inside[name]]
    if rest and (below or taken == {"mnist"}):
        logger.warning("Leaving out what is not a dataset that is known: %s.", quoted(rest[:20]))
    return here + below


def as_named(dataset: str, root: Folder) -> Found:
    """For a source that was not recognised, but that the user says is this dataset."""
    if dataset in BENCHMARKS:
        return _benchmark(store_name(dataset, root), root, as_benchmark(dataset, root))
    return _raw(dataset, unwrap(root))


def _raw(dataset: str, root: Folder) -> Found:
    _, read = LAYOUTS[dataset]
    return Found(dataset, root.name, lambda specs: read(root, specs), is_guess=True)


def _benchmark(name: str, root: Folder, read: Reader, *, gives_way: bool = False) -> Found:
    return Found(
        name, root.name, lambda specs: read(), is_guess=True, is_benchmark=True, gives_way=gives_way
    )


def _recognise_wrapped(root: Folder, benchmarks: bool) -> list[Found]:
    if found := _recognise(root, benchmarks):
        return found
    inner = list(root.folders().values())
    return _recognise_wrapped(inner[0], benchmarks) if len(inner) == 1 else []


def _recognise(root: Folder, benchmarks: bool) -> list[Found]:
    if file := root.file("dataset_spec.json"):
        return [_records(root, file)]
    others = [
        _benchmark(name, root, read, gives_way=form.gives_way)
        for name, read, form in (find_benchmarks(root) if benchmarks else ())
    ]
    if any("imagenet" in found.dataset and not found.gives_way for found in others):
        return others  # Their lists and folders would pass for ImageNet or Fungi.
    if (train := root.folder("train")) and is_imagenet(train):
        return [_raw("ilsvrc_2012", train)]  # Meta-Dataset does not use the val folder beside it.
    return others + [_raw(name, root) for name, (holds, _) in LAYOUTS.items() if holds(root)]


def _records(root: Folder, file: File) -> Found:
    def read_spec() -> DatasetSpec:
        with parsing(file.name), file.open() as stream:
            return parse_spec(stream.read(), file.name)

    try:
        name = read_spec().name
    except InputError:  # It is raised again when this dataset's turn comes.
        name = root.own_name
    # PMF leaves the spec as it was, so only the files tell the two apart.
    suffixes = {name.partition(".")[2] for name, _ in root.files() if name[:1].isdecimal()}
    reader = pmf if "h5" in suffixes and "tfrecords" not in suffixes else tfrecords
    return Found(name, root.name, lambda specs: reader.read(root, read_spec()))
