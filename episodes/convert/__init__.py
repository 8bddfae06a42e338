"""From a dataset as it was downloaded to a store."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from fsl_wfrm.episodes.convert.benchmarks import BENCHMARKS
from fsl_wfrm.episodes.convert.coop import read_split_file
from fsl_wfrm.episodes.convert.folders import read_folders, read_listed
from fsl_wfrm.episodes.convert.pipeline import Conversion
from fsl_wfrm.episodes.convert.raw import LAYOUTS
from fsl_wfrm.episodes.convert.recognise import Found, as_named, find_datasets
from fsl_wfrm.episodes.convert.source import Source
from fsl_wfrm.episodes.convert.specs import Specs
from fsl_wfrm.episodes.opening import ARRAY_SUFFIXES, SPLIT_FILE_PREFIX, is_split_file
from fsl_wfrm.episodes.spec import POOLED, split_name
from fsl_wfrm.episodes.store import Store
from fsl_wfrm.errors import InputError, quoted, require_choice
from fsl_wfrm.images.folders import open_folder
from fsl_wfrm.images.labelled import is_list
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.runtime.atomic import require_writable
from fsl_wfrm.runtime.progress import OnProgress, ignore_progress

__all__ = ["convert"]

logger = logging.getLogger(__name__)


def convert(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dataset: str | None = None,
    specs: str | os.PathLike[str] | None = None,
    name: str | None = None,
    split: str | None = None,
    overwrite: bool = False,
    allow_partial: bool = False,
    skip_unreadable: bool = False,
    pixel_range: str | Sequence[float] | None = None,
    bands: str | int | Sequence[int] | None = None,
    columns: str | Sequence[str | int] | None = None,
    progress: OnProgress = ignore_progress,
) -> Path:
    """Write a store, or a folder of them, and return `out`. docs/data.md lists the sources.

    Args:
        source: A folder, a zip archive, a CSV or TSV of paths and labels, or CoOp's JSON.
        out: The store to write. For Meta-Dataset's sources, or for several benchmarks, it may be a
            folder (a path with no suffix) to hold one for each. A store appears only once complete.
        dataset: Which standard dataset this is, or "folders" for plain class folders.
            By default it is recognised.
        specs: A folder with Meta-Dataset's specs, which are otherwise downloaded when needed.
        name: The name in reports. Defaults to Meta-Dataset's, or else to the store's stem.
        split: Convert only "train", "val" or "test".
        overwrite: Replace stores that exist.
        allow_partial: Accept an incomplete copy of one of Meta-Dataset's sources, and mark it so.
        skip_unreadable: Leave out images that cannot be read, in place of stopping.
        pixel_range: The values of black and white in your own images, such as (0, 1023).
        bands: Which of their bands to use, counted from 1, such as (4, 3, 2).
        columns: A list's columns of paths and labels, by name or by number from 1.
        progress: Called as images are done.
    """
    source, out, official = Path(source), Path(out), Specs(specs)
    split = None if split is None else split_name(split)
    stated = Decoding.of(pixel_range, bands).stated()
    if columns is not None and not is_list(source):
        raise InputError(f"--columns is for a list, and {source} is not one. Leave it out.")
    if dataset is not None:
        require_choice("dataset", dataset, [*LAYOUTS, *BENCHMARKS, "folders"])

    def write(found: Found, path: Path) -> None:
        require_writable(path, inputs=[source], kind="a store")
        if path.is_file() and not overwrite:
            raise InputError(f"{path} already exists. Choose another name, or add --overwrite.")
        read = _read(found, official, dataset)
        read = replace(read, spec=replace(read.spec, decoding=stated))
        conversion = Conversion(read, found.where, split, allow_partial=allow_partial)
        if found.is_benchmark:
            logger.info('Reading %s as "%s".', found.where, found.dataset)
        default = path.stem if found.is_benchmark else None
        conversion.write(path, name or default, skip_unreadable, progress)
        with Store(path) as store:
            title = f'"{store.name}"{" (partial)" if store.spec.partial else ""}'
            counts = len(store.spec.classes), len(store)
            logger.info("Wrote %s to %s: %d classes, %d images.", title, path, *counts)
            if store.spec.image_splits:
                logger.warning(POOLED, store.name)
            for caveat in store.spec.caveats:
                logger.warning('Reports will say of "%s" that %s.', store.name, caveat)
            is_own = dataset is None and not (store.spec.official or found.is_benchmark)
            if is_own and store.name in LAYOUTS:
                logger.warning(
                    "This was read as plain class folders. For Meta-Dataset's splits and "
                    "treatment, convert it with --dataset %s.",
                    store.name,
                )

    datasets = _standard_datasets(source, dataset)
    if stated and dataset is None:  # EuroSAT's 13-band tiles have the benchmark's classes.
        datasets = [found for found in datasets if not found.is_benchmark]
    if datasets and stated and dataset != "tiered_imagenet":  # Its arrays may be saved as RGB.
        raise InputError(
            f'{source} holds "{datasets[0].dataset}", whose pixels are fixed. Leave out '
            "--pixel-range and --bands, or read it with --dataset folders."
        )
    if name is not None or (out.suffix and not out.is_dir()):
        datasets = _preferring_meta_dataset(datasets)
    if dataset in (None, "folders") and (own := _own_dataset(source, out.stem, datasets, columns)):
        write(own, out)
    elif len(datasets) == 1 and datasets[0].is_benchmark and not out.is_dir():
        write(datasets[0], out)
    elif out.is_dir() or not out.suffix:
        if name is not None and len(datasets) > 1:
            raise InputError(f"{source} holds several datasets, so --name cannot apply.")
        keep = None if overwrite else partial(_keep, split=split, allow_partial=allow_partial)
        _write_each(datasets, out, write, keep)
    elif len(datasets) > 1:
        raise InputError(
            f"{source} holds {quoted(found.dataset for found in datasets)}. Give a folder in place "
            f"of {out}, choose with --dataset, or give one's path, such as {datasets[0].where}."
        )
    else:
        write(datasets[0], out)
    return out


def convert_temporarily(source: Path, file: IO[bytes], progress: OnProgress) -> None:
    """Write into `file` what `convert` would, with no flags, into a store named after `source`."""
    whole = Path(os.path.abspath(source))  # noqa: PTH100 (`resolve` would follow links.)
    datasets = _standard_datasets(source, None)
    name = whole.name if source.is_dir() else whole.stem.removeprefix(SPLIT_FILE_PREFIX)
    own = _own_dataset(source, name, datasets)
    found, *others = [own] if own else datasets
    if others:
        raise InputError(
            f"{source} holds {quoted(each.dataset for each in (found, *others))}. Give the path "
            f"of each, such as {found.where}."
        )
    conversion = Conversion(_read(found, Specs(None), None), found.where, None, allow_partial=False)
    conversion.write(file, None, False, progress)


def _read(found: Found, specs: Specs, asked_for: str | None) -> Source:
    try:
        return found.read(specs)
    except InputError as error:
        if asked_for is not None or not found.is_guess:
            raise
        raise InputError(
            f'{error} {found.where} was taken for "{found.dataset}". If it is not, give its class '
            "folders with --dataset folders."
        ) from error


def _own_dataset(
    source: Path, name: str, standard: list[Found], columns: str | Sequence[str | int] | None = None
) -> Found | None:
    """The source as a user's own images, unless the `standard` datasets in it come first."""
    if is_list(source):
        return Found(name, str(source), lambda specs: read_listed(source, name, columns))
    if is_split_file(source):
        return Found(name, str(source), lambda specs: read_split_file(source, name))
    if not standard:
        return Found(name, str(source), lambda specs: read_folders(open_folder(source), name))
    if len(standard) == 1 and standard[0].gives_way:
        with suppress(InputError):
            folders = read_folders(open_folder(source), name)
            logger.warning(
                '%s seems to hold "%s", but is read as plain class folders. To take only the '
                "benchmark's images, and check them, convert it with --dataset %s.",
                source,
                standard[0].dataset,
                standard[0].dataset,
            )
            return Found(name, str(source), lambda specs: folders)
    return None


def _preferring_meta_dataset(datasets: list[Found]) -> list[Found]:
    """Where only one store can be written, a lone source of Meta-Dataset is the one."""
    kept = [found for found in datasets if not found.is_benchmark]
    if len(kept) != 1:
        return datasets
    if others := [found.dataset for found in datasets if found.is_benchmark]:
        logger.warning("Leaving out %s, which --dataset can choose.", quoted(others))
    return kept


def _standard_datasets(source: Path, dataset: str | None) -> list[Found]:
    if dataset == "folders" or (dataset is None and (is_list(source) or is_split_file(source))):
        return []
    if source.suffix in ARRAY_SUFFIXES and source.is_file():
        raise InputError(
            f"{source} is at most part of a dataset. Give its folder, {source.parent}."
        )
    root = open_folder(source)
    everything = find_datasets(root, benchmarks=dataset not in LAYOUTS)
    if dataset is None:
        return everything
    named = [found for found in everything if found.is_named(dataset)]
    return named or [as_named(dataset, root)]


def _write_each(
    datasets: list[Found],
    out: Path,
    write: Callable[[Found, Path], None],
    keep: Callable[[Path], None] | None,
) -> None:
    """One dataset's failure does not stop the rest, and a second try keeps what is finished."""
    places: dict[Path, list[Found]] = {}
    for found in datasets:
        places.setdefault(out / f"{Path(found.dataset).name}.h5", []).append(found)
    failures = []
    for path, (found, *rivals) in places.items():
        try:
            if keep is not None and path.is_file():
                keep(path)
            elif rivals:
                raise InputError(f"It could be {found.where} or {rivals[0].where}. Convert one.")
            else:
                write(found, path)
        except InputError as error:
            failures.append(f"\n{found.dataset}: {error}")
    if failures:
        raise InputError(f"{len(failures)} of {len(places)} datasets failed.{''.join(failures)}")


def _keep(path: Path, split: str | None, allow_partial: bool) -> None:
    with Store(path) as store:
        present = list(dict.fromkeys(entry.split for entry in store.spec.classes))
        if split not in (None, *present):
            raise InputError(f"{path} exists, without the {split} split. Add --overwrite.")
        if store.spec.official and store.spec.partial and not allow_partial:
            raise InputError(f"{path} exists, and is partial. Add --overwrite or --allow-partial.")
        logger.warning(
            "Keeping %s, with its splits %s. --overwrite redoes it.", path, quoted(present)
        )
