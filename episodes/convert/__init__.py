"""From a dataset as it was downloaded to a store."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fsl_wfrm.atomic import require_writable
from fsl_wfrm.episodes.convert import folders, omniglot
from fsl_wfrm.episodes.files import File, open_tree
from fsl_wfrm.episodes.images import UnreadableImage, decode
from fsl_wfrm.episodes.parallel import map_ahead
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec, split_name
from fsl_wfrm.episodes.store import write_store
from fsl_wfrm.episodes.support import (
    LabelledClass,
    is_list,
    listed_classes,
    quoted,
    report_unreadable,
)
from fsl_wfrm.errors import InputError, require_choice
from fsl_wfrm.progress import OnProgress, Progress, ignore_progress

__all__ = ["convert"]


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    name: str | None = None,
    split: str | None = None,
    overwrite: bool = False,
    allow_partial: bool = False,
    skip_unreadable: bool = False,
    progress: OnProgress = ignore_progress,
) -> Path:
    """Write the store `out` from class folders, a list of labelled images, or Omniglot.

    Args:
        source: A folder, a zip archive, or a CSV or TSV of paths and labels.
        out: The store to write. It appears only once it is complete.
        dataset: "omniglot" to insist on that layout, which is otherwise recognised.
        name: The name in reports. Defaults to the dataset's, or else to the stem of `out`.
        split: Convert only "train", "val" or "test".
        overwrite: Replace `out` if it exists.
        allow_partial: Accept an incomplete copy of a standard dataset, and mark it so.
        skip_unreadable: Leave out images that cannot be read, in place of stopping.
        progress: Called as images are done.
    """
    source, out = Path(source), Path(out)
    split = None if split is None else split_name(split)
    if dataset is not None:
        require_choice("dataset", dataset, ["omniglot"])
    require_writable(out, inputs=[source])
    if out.is_file() and not overwrite:
        raise InputError(f"{out} already exists. Choose another name, or add --overwrite.")

    with _open_source(source, dataset) as (classes, is_omniglot):
        if split is not None:
            present = dict.fromkeys(entry.split for entry in classes)
            if split not in present:
                raise InputError(f'{source} has no "{split}" split, only {quoted(present)}.')
            classes = [entry for entry in classes if entry.split == split]
        if skip_unreadable:
            classes = _readable(classes, progress)
        problems = omniglot.differences(classes, split) if is_omniglot else []
        if problems and not allow_partial:
            raise InputError(
                f"{source} is not the whole of Omniglot: {'; '.join(problems)}. Complete it, "
                "choose a whole split with --split, or accept it with --allow-partial."
            )
        spec = DatasetSpec(
            name=name or ("omniglot" if is_omniglot else out.stem),
            classes=tuple(ClassSpec(c.name, len(c.files), c.split, c.group) for c in classes),
            partial=bool(problems),
        )
        write_store(
            out, spec, _encoded(classes, omniglot.encode if is_omniglot else _keep, progress)
        )
    return out


@contextmanager
def _open_source(source: Path, dataset: str | None) -> Iterator[tuple[list[LabelledClass], bool]]:
    """The source's classes, and whether they are Omniglot's."""
    if dataset is None and is_list(source):
        yield listed_classes(source), False
        return
    with open_tree(source) as root:
        if dataset == "omniglot" or omniglot.recognises(root):
            yield omniglot.classes(root), True
        else:
            yield folders.classes(root), False


def _keep(file: File) -> bytes:
    """The file's own bytes, once we know that they decode."""
    data = file.read()
    decode(data, file.name)
    return data


def _attempts(
    task: str,
    classes: Sequence[LabelledClass],
    encode: Callable[[File], bytes],
    progress: OnProgress,
) -> Iterator[bytes | UnreadableImage]:
    def attempt(file: File) -> bytes | UnreadableImage:
        try:
            return encode(file)
        except UnreadableImage as error:
            return UnreadableImage(error.name, error.reason)  # Without the traceback's bytes.

    files = [file for entry in classes for file in entry.files]
    for done, result in enumerate(map_ahead(attempt, files), start=1):
        progress(Progress(task, done, len(files), f"{done}/{len(files)} images"))
        yield result


def _encoded(
    classes: Sequence[LabelledClass], encode: Callable[[File], bytes], progress: OnProgress
) -> Iterator[bytes]:
    errors = []
    for result in _attempts("converting", classes, encode, progress):
        if isinstance(result, UnreadableImage):
            errors.append(result)
        elif not errors:
            yield result
    report_unreadable(errors, skip=False)


def _readable(classes: Sequence[LabelledClass], progress: OnProgress) -> list[LabelledClass]:
    results = _attempts("checking", classes, _keep, progress)
    errors = [result for result in results if isinstance(result, UnreadableImage)]
    report_unreadable(errors, skip=True)
    bad = {error.name for error in errors}
    kept = [replace(c, files=tuple(f for f in c.files if f.name not in bad)) for c in classes]
    if empty := [entry.name for entry in kept if not entry.files]:
        raise InputError(f"These classes have no readable image: {quoted(empty)}. Remove them.")
    return kept
