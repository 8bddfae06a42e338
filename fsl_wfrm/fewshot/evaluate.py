"""Evaluating methods on the same episodes of one or more stores."""

import json
import logging
import os
import platform
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fsl_wfrm import __version__
from fsl_wfrm.adapters.backbone import Backbone, load_backbone
from fsl_wfrm.adapters.hardware import PRECISIONS, choose_device, choose_precision, device_name
from fsl_wfrm.adapters.vit import Encoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.episodes.spec import split_name
from fsl_wfrm.errors import InputError, require_integer
from fsl_wfrm.fewshot.memory import parse_size
from fsl_wfrm.fewshot.methods import Method, choose_method
from fsl_wfrm.fewshot.scoring import Scorer, Task, count_passes
from fsl_wfrm.progress import Meter, OnProgress, ignore_progress
from fsl_wfrm.results.log import Log
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.run import Run, extend_run

logger = logging.getLogger(__name__)

StrPath = str | os.PathLike[str]


def evaluate(
    stores: StrPath | Sequence[StrPath],
    methods: str | Sequence[str] = ("protonet", "ett", "fgsm-f", "wfrm"),
    episodes: int = 600,
    out: StrPath | None = None,
    *,
    split: str = "test",
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    flat: bool = False,
    seed: int = 0,
    backbone: StrPath = "dinov2-small",
    image_size: int = 224,
    steps: int | None = None,
    lr: float | None = None,
    rho: float | None = None,
    alpha: float | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_memory: str | int | None = None,
    progress: OnProgress = ignore_progress,
) -> Run:
    """Score every method on episodes 0 to `episodes` − 1 of every store.

    Each score is written to the run folder `out` as it ends, and scores that are already there are
    not made again. The result holds everything in that folder. With no `out`, nothing is written.
    The other arguments are the flags of `fsl-wfrm evaluate`.
    """
    names = methods.split(",") if isinstance(methods, str) else methods
    chosen = {
        name: choose_method(name, steps=steps, lr=lr, rho=rho, alpha=alpha)
        for name in map(str.strip, names)
    }
    paths = [stores] if isinstance(stores, str | os.PathLike) else list(stores)
    if not paths or not chosen:
        raise InputError("Give at least one store and one method.")
    require_integer("--episodes", episodes, 1)
    memory_limit = parse_size(max_memory)
    hardware = choose_device(device)
    precision = choose_precision(precision, hardware)
    sampling: dict[str, Any] = {"way": way, "shot": shot, "query": query, "flat": flat}
    sampling |= {"split": split_name(split), "seed": seed}

    with ExitStack() as stack:
        opened = [stack.enter_context(Store(path)) for path in paths]
        _require_distinct_names(opened)
        samplers = [Sampler(store, **sampling) for store in opened]
        weights = load_backbone(backbone)
        encoder = Encoder(weights, image_size, hardware, PRECISIONS[precision])
        manifest = _describe(opened, chosen, episodes, sampling, weights, encoder, precision)
        run = Run(manifest, []) if out is None else extend_run(Path(out), manifest)

        done = {score.key for score in run.scores}
        work = [
            _remaining_tasks(store.name, sampler, chosen, episodes, done)
            for store, sampler in zip(opened, samplers, strict=True)
        ]
        logger.info(
            "%s at %d pixels, in %s on %s. %d scores to make%s.",
            *(weights.name, image_size, precision, device_name(hardware)),
            sum(len(task.methods) for tasks in work for task in tasks),
            f", beside the {len(done)} already in {out}" if done else "",
        )
        meter = Meter("evaluating", sum(map(count_passes, work)), progress)
        log, scores = None if out is None else Log(Path(out)), list(run.scores)
        for store, tasks in zip(opened, work, strict=True):
            for score in Scorer(store, tasks, encoder, memory_limit, meter):
                if log is not None:
                    log.append(score)
                scores.append(score)
    return Run(run.manifest, scores)


def _require_distinct_names(stores: Sequence[Store]) -> None:
    seen: dict[str, Store] = {}
    for store in stores:
        if seen.setdefault(store.name, store) is not store:
            raise InputError(
                f'{seen[store.name].path} and {store.path} are both named "{store.name}". Give '
                "only one, or convert one again with another --name."
            )


def _remaining_tasks(
    dataset: str,
    sampler: Sampler,
    methods: dict[str, Method],
    episodes: int,
    done: set[tuple[str, str, int]],
) -> list[Task]:
    return [
        Task(sampler.episode(index), left, sampler.learning_seed(index))
        for index in range(episodes)
        if (left := {n: m for n, m in methods.items() if (dataset, n, index) not in done})
    ]


def _describe(
    stores: Sequence[Store],
    methods: dict[str, Method],
    episodes: int,
    sampling: dict[str, Any],
    backbone: Backbone,
    encoder: Encoder,
    precision: str,
) -> Manifest:
    libraries = {name: version(name) for name in ("torch", "timm", "numpy", "pillow")}
    content = {
        "settings": {
            **sampling,
            "weights": backbone.fingerprint(),
            "image_size": encoder.image_size,
            "resize": "squash",
            "mean": backbone.conventions.mean,
            "std": backbone.conventions.std,
            "precision": precision,
        },
        "datasets": {
            store.name: {"fingerprint": store.fingerprint, "partial": store.spec.partial}
            for store in stores
        },
        "methods": {name: method.describe() for name, method in methods.items()},
        "planned": {store.name: dict.fromkeys(methods, episodes) for store in stores},
        "launches": [
            {
                "started": datetime.now(UTC).isoformat(timespec="seconds"),
                "backbone": backbone.name,
                "stores": [str(store.path) for store in stores],
                "device": device_name(encoder.device),
                "versions": {
                    "fsl-wfrm": __version__,
                    "python": platform.python_version(),
                    **libraries,
                },
            }
        ],
    }
    # Through JSON, so that it compares equal to a stored copy even if given NumPy's numbers.
    return Manifest(**json.loads(json.dumps(content, default=lambda number: number.item())))
