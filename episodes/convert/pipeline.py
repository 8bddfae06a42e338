"""From a source to a store: encoding on every core, and counting against the spec."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from fsl_wfrm.episodes.convert.source import Images, Item, Source
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.episodes.writer import write_store
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.decoding import UnreadableImage, decode
from fsl_wfrm.images.labelled import refuse_empty_classes, report_unreadable
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.survey import Glance, glance, on_one_scale, warn_of_losses
from fsl_wfrm.runtime.parallel import map_ahead
from fsl_wfrm.runtime.progress import OnProgress, Progress

logger = logging.getLogger(__name__)

# Starting processes takes about a second, which a small dataset would not win back.
PROCESSES_FROM = 5000

_BATCH_ITEMS = 256
_BATCH_BYTES = 2**21

_Batch = list[tuple[int, Item]]
_Result = tuple[int, bytes | UnreadableImage | None]


class Conversion:
    """One source, or one split of it. An incomplete copy is refused before any work if possible."""

    def __init__(
        self, source: Source, where: str, split: str | None, *, allow_partial: bool
    ) -> None:
        self.source, self.where, self.split = source, where, split
        self.allow_partial = allow_partial
        self.classes = [entry for entry in source.spec.classes if split in (None, entry.split)]
        self.images: list[Images] = [source.images(entry) for entry in self.classes]
        counts = [images.count for images in self.images]
        if not any(counts):
            raise InputError(
                f'{where} has no images of "{source.spec.name}"'
                f"{f' in a {split} split' if split else ''}. Check the path and the flags, or "
                "read it as plain class folders with --dataset folders."
            )
        # A class may yet shrink to the right size, as empty crops are dropped.
        self._checked(
            [min(n, c.size) if n else 0 for n, c in zip(counts, self.classes, strict=True)]
        )

    def write(
        self, out: Path | IO[bytes], name: str | None, skip_unreadable: bool, progress: OnProgress
    ) -> None:
        name = name or self.source.spec.name
        total, counts = sum(images.count for images in self.images), [0] * len(self.classes)
        decoding = dict(self.source.spec.decoding)
        listed = self.source.spec.image_splits
        origins = {label: Counter(own).elements() for label, own in listed.items()}
        image_splits = {label: dict(own) for label, own in listed.items()}

        def encoded() -> Iterator[bytes]:
            work = partial(_prepare_batch, self.source.to_bytes, Decoding.of(**decoding))
            batches = map_ahead(work, self._batches(total), processes=total >= PROCESSES_FROM)
            errors, done, glances = [], 0, Counter[Glance]()
            with closing(batches):
                for results, seen in batches:
                    glances.update(seen)
                    for position, result in results:
                        label = self.classes[position].name
                        origin = next(origins[label]) if origins else None
                        if isinstance(result, UnreadableImage):
                            errors.append(result)
                            if origin:
                                image_splits[label][origin] -= 1
                        elif result is not None and (skip_unreadable or not errors):
                            counts[position] += 1
                            yield result
                    done += len(results)
                    progress(Progress(f"converting {name}", done, total, f"{done}/{total} images"))
            report_unreadable(errors, skip=skip_unreadable)
            white, glances = on_one_scale(glances)
            if white:
                decoding["integer_white"] = white
            if not self.source.spec.official:
                warn_of_losses(glances)

        def spec() -> DatasetSpec:
            counted = self._spec(counts)
            return replace(counted, name=name, decoding=decoding, image_splits=image_splits)

        write_store(out, spec, encoded())

    def _spec(self, counts: Sequence[int]) -> DatasetSpec:
        spec, pairs = self.source.spec, list(zip(self.classes, counts, strict=True))
        classes = tuple(replace(entry, size=count) for entry, count in pairs if count)
        if not spec.official:
            refuse_empty_classes([entry.name for entry, count in pairs if not count])
        return replace(
            spec,
            classes=classes,
            partial=self._checked(counts) if spec.official else self._departs(classes),
            graph={s: nodes for s, nodes in spec.graph.items() if self.split in (None, s)},
        )

    def _checked(self, counts: Sequence[int]) -> bool:
        """Whether these counts make a partial copy. Raises if that is not allowed."""
        if not self.source.spec.official:
            return False
        problems = _differences(self.classes, counts) + self.source.check(self.classes, self.split)
        if problems and not self.allow_partial:
            raise InputError(
                f'{self.where} is not the whole of "{self.source.spec.name}": '
                f"{'; '.join(problems)}. Complete it, choose a whole split with --split, or "
                "accept it with --allow-partial. If it is another dataset, use --dataset folders."
            )
        return bool(problems)

    def _departs(self, classes: Sequence[ClassSpec]) -> bool:
        """The other benchmarks have no one official copy, so a different one is only marked."""
        if problems := self.source.check(classes, self.split):
            logger.warning(
                '%s is not the standard "%s": %s. Reports will mark it as partial. If it is '
                "another dataset, give its class folders with --dataset folders.",
                self.where,
                self.source.spec.name,
                "; ".join(problems),
            )
        return bool(problems)

    def _batches(self, total: int) -> Iterator[_Batch]:
        batch: _Batch = []
        size, most = 0, max(1, min(_BATCH_ITEMS, total // 64))
        for position, images in enumerate(self.images):
            for item in images.items():
                batch.append((position, item))
                size += _bytes_in(item[1])
                if len(batch) >= most or size >= _BATCH_BYTES:
                    yield batch
                    batch, size = [], 0
        if batch:
            yield batch


def _differences(classes: Sequence[ClassSpec], counts: Sequence[int]) -> list[str]:
    pairs, problems = list(zip(classes, counts, strict=True)), []
    if missing := [entry.name for entry, count in pairs if not count]:
        problems.append(
            f'{len(missing)} of {len(pairs)} classes are missing, such as "{missing[0]}"'
        )
    if wrong := [(entry, count) for entry, count in pairs if count not in (0, entry.size)]:
        entry, count = wrong[0]
        problems.append(
            f'{len(wrong)} class(es) have the wrong number of images, such as "{entry.name}" with '
            f"{count} in place of {entry.size}"
        )
    return problems


def _bytes_in(content: Any) -> int:
    content = content[0] if isinstance(content, tuple) else content
    return len(content) if isinstance(content, bytes) else getattr(content, "nbytes", 0)


def _prepare_batch(
    to_bytes: Callable[[str, Any], bytes | None] | None,
    decoding: Decoding,
    batch: Iterable[tuple[int, Item]],
) -> tuple[list[_Result], list[Glance]]:
    results: list[_Result] = []
    glances = []
    for position, (name, content) in batch:
        try:
            if isinstance(content, UnreadableImage):
                raise content
            if to_bytes is None:
                glances.append(glance(decode(content, name, decoding)))
            results.append((position, to_bytes(name, content) if to_bytes else content))
        except UnreadableImage as error:  # A copy, without the traceback and its bytes.
            results.append((position, UnreadableImage(error.name, error.reason)))
    return results, glances
