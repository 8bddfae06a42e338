"""Leave-one-domain-out evaluation, from paths and flags to a run folder."""

import logging
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

from fsl_wfrm.backbones.loading import RANDOM
from fsl_wfrm.dg.configurations import PERTURBATIONS, Family
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.layouts import check_shared_classes, read_domains, recognise
from fsl_wfrm.dg.domains.loading import Loaded, load, with_stores
from fsl_wfrm.dg.flags import Algorithms, Options, choose_algorithms, read_options
from fsl_wfrm.dg.jobs import Worker
from fsl_wfrm.dg.network.backbones import choose_extractor
from fsl_wfrm.dg.network.frozen import encode
from fsl_wfrm.dg.network.network import tune_only
from fsl_wfrm.dg.plan import SPLITS, Plan, describe_run, held_out, require_unseen
from fsl_wfrm.dg.recipes import RECIPE_OF_LAYOUT, RECIPES
from fsl_wfrm.dg.selection import RULES
from fsl_wfrm.dg.trainer import Workshop, repeatable
from fsl_wfrm.errors import (
    DivergenceError,
    InputError,
    explaining_memory,
    quoted,
    require_between,
    require_choice,
    require_integer,
)
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import report_unreadable, require_two_classes
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.results import load_run
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.manifest import describe_launch, stored_setting
from fsl_wfrm.results.recorder import Recorder
from fsl_wfrm.runtime.arguments import Names, Numbers, StrPath, as_json, names, numbers
from fsl_wfrm.runtime.devices import (
    PRECISIONS,
    choose_device,
    choose_precision,
    device_name,
    own_modes,
)
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress
from fsl_wfrm.runtime.shards import Shard

logger = logging.getLogger(__name__)


def evaluate_dg(
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    algorithm: Algorithms = "erm",
    perturbation: Names = "none",
    target: Names | None = None,
    recipe: str | None = None,
    heterogeneous: bool | None = None,
    seed: int = 0,
    seeds: int | None = None,
    selection: Names = "source",
    search: int | None = None,
    splits: str | None = None,
    backbone: StrPath | None = None,
    weights: StrPath | None = None,
    tune: Names | None = None,
    image_size: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    validate_every: int | None = None,
    optimiser: str | None = None,
    augmentation: str | None = None,
    freeze_batch_norm: bool | None = None,
    lr: Numbers | None = None,
    weight_decay: Numbers | None = None,
    classifier_weight_decay: Numbers | None = None,
    dropout: Numbers | None = None,
    rho: Numbers | None = None,
    alpha: Numbers | None = None,
    clamp: bool = False,
    options: Options = "",
    skip_unreadable: bool = False,
    allow_truncated: bool = False,
    pixel_range: str | Sequence[float] | None = None,
    bands: str | int | Sequence[int] | None = None,
    shard: str | None = None,
    checkpoint_seconds: float = 60,
    device: str = "auto",
    precision: str = "auto",
    progress: OnProgress = ignore_progress,
) -> DomainRun:
    """Train each algorithm with each perturbation on all domains but a target, and score it there.

    Results, models and checkpoints go into the run folder `out`, and what is already there is not
    done again. The other arguments are the flags of `fsl-wfrm dg`; None means the recipe's value.
    Unlike that command, this ignores torchrun's ranks: it does every training unless given a
    `shard`.
    """
    paths = [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
    layout = recognise(paths)
    recipe = RECIPE_OF_LAYOUT.get(layout, "default") if recipe is None else recipe
    require_choice("recipe", recipe, RECIPES)
    preset = RECIPES[recipe]
    algorithms = choose_algorithms(algorithm, recipe)
    perturbations = _choices("perturbation", perturbation, PERTURBATIONS)
    rules = tuple(_choices("selection", selection, RULES))
    heterogeneous = preset.heterogeneous if heterogeneous is None else bool(heterogeneous)
    splits = preset.splits if splits is None else splits
    seeds = preset.seeds if seeds is None else seeds
    search = preset.search if search is None else search
    require_choice("splits", splits, SPLITS)
    require_integer("--seed", seed, 0, math.inf)
    require_integer("--seeds", seeds, 1, 1000)
    require_integer("--search", search, 1, 1000)
    require_between("--checkpoint-seconds", checkpoint_seconds, 0)
    if search > 1 and not preset.space:
        raise InputError(
            f'The recipe "{recipe}" has no ranges to --search. Use --recipe domainbed, or give '
            "lists, such as --lr 0.001,0.01."
        )
    if steps is not None and epochs is not None:
        raise InputError("Give --steps or --epochs, not both.")
    if weights == RANDOM and freeze_batch_norm is None:
        freeze_batch_norm = False  # There are no statistics worth keeping.
    own_options = read_options(options, algorithms)
    given = _given(
        single={
            "steps": steps,
            "epochs": epochs,
            "batch_size": batch_size,
            "validate_every": validate_every,
            "optimiser": optimiser,
            "augmentation": augmentation,
            "freeze_batch_norm": freeze_batch_norm,
            "clamp": clamp or None,
        },
        listed={
            "lr": lr,
            "weight_decay": weight_decay,
            "classifier_weight_decay": classifier_weight_decay,
            "dropout": dropout,
            "rho": rho,
            "alpha": alpha,
        },
    )
    if perturbations == ["none"] and (idle := given.keys() & {"rho", "alpha", "clamp"}):
        raise InputError(f"--{min(idle)} does nothing without a --perturbation, such as wfrm.")
    decoding = with_stores(Decoding.of(pixel_range, bands, truncated=bool(allow_truncated)), paths)
    own, hardware = Shard.parse(shard), choose_device(device)
    precision = choose_precision(precision, hardware, stored_setting(out, "precision"))

    with ExitStack() as stack:
        stack.enter_context(own_modes(hardware))
        stack.enter_context(repeatable(hardware))
        domains = read_domains(paths, stack, dealt=splits == "domainbed")
        known = [domain.name for domain in domains]
        wanted = list(preset.targets) if target is None else names("--target", target)
        groups = held_out(wanted, known, heterogeneous)
        targets = {name for group in groups for name in group}
        if layout == "decathlon":  # The challenge's targets never serve as sources.
            domains = [d for d in domains if d.name in targets or d.name not in preset.targets]
        _check_classes(domains, heterogeneous)

        extractor, tuned = choose_extractor(preset, backbone, weights, tune, image_size)
        tune_only(sample := extractor.build(), tuned)
        sizes, families = (sample.width, 3 * extractor.image_size**2), []
        for (label, usual), kind in product(algorithms.items(), perturbations):
            changes, settings = usual.recipe_schedules.get(recipe, {}), given | own_options[label]
            family = Family(label, usual, kind, preset, changes, settings, search, *sizes)
            families.append(family)
        plan = Plan(families, groups, range(seed, seed + seeds), splits, rules, heterogeneous)
        plan.check([domain.name for domain in domains])
        loaded = _load(domains, extractor.image_size, decoding, skip_unreadable, progress)
        require_unseen(extractor, [data for data in loaded if data.domain.name in targets])
        jobs = list(plan.jobs(loaded))

        workshop = Workshop(extractor, tuned, heterogeneous, hardware, PRECISIONS[precision])
        launch = describe_launch(
            backbone=extractor.backbone.name,
            recipe=recipe,
            data=[str(path) for path in paths],
            shard=str(own),
            device=device_name(hardware),
        )
        manifest = describe_run(plan, loaded, workshop, precision, layout, launch)
        recorder = stack.enter_context(Recorder(Path(out), manifest))
        left = [i for i in own.indices(len(jobs)) if not jobs[i].keys() <= recorder.done]
        logger.info(
            "Recipe %s: %s at %d pixels, in %s on %s. %d of %d trainings to do here.",
            *(recipe, extractor.backbone.name, extractor.image_size),
            *(precision, device_name(hardware)),
            *(len(left), len(jobs)),
        )
        if heterogeneous:
            logger.info("The sources are %s.", quoted(s.name for s in jobs[0].training.sources))
        if splits == "official" and (unsplit := [d.name for d in domains if not d.official]):
            logger.info(
                "These have no splits of their own, so are split at random: %s.", quoted(unsplit)
            )

        if preset.frozen and left:
            predictor = Predictor(extractor.model(None, (), {}), hardware, workshop.dtype)
            with explaining_memory("encoding the images", "Lower --image-size"):
                loaded = encode(loaded, predictor, recorder, checkpoint_seconds, progress)
            jobs = list(plan.jobs(loaded))
        task = "training" if own.count == 1 else f"shard {own}"
        meter = Meter(task, sum(jobs[i].cost() for i in left), progress)
        worker = Worker(workshop, recorder, meter, checkpoint_seconds)
        worker.expect(jobs)
        for job in (jobs[i] for i in left):
            with explaining_memory(f"training {job}", "Lower --batch-size or --image-size"):
                worker.do(job)
    run = load_run(out)
    assert isinstance(run, DomainRun)
    if own.count == 1 and not run.summary():
        raise DivergenceError("Every training diverged. Lower --lr or --rho, with another --out.")
    return run


def _choices(what: str, value: Names, known: Sequence[str]) -> list[str]:
    chosen = names(f"--{what}", value)
    for name in chosen:
        require_choice(what, name, known)
    return chosen


def _given(single: dict[str, Any], listed: dict[str, Numbers | None]) -> dict[str, list[Any]]:
    return {name: [as_json(value)] for name, value in single.items() if value is not None} | {
        name: numbers(f"--{name.replace('_', '-')}", value)
        for name, value in listed.items()
        if value is not None
    }


def _check_classes(domains: Sequence[Domain], heterogeneous: bool) -> None:
    if not heterogeneous:
        check_shared_classes(domains)
    for domain in domains:
        require_two_classes(f'The domain "{domain.name}"', domain.classes)
        if lacking := domain.untrained_classes():
            logger.warning(
                'The training images of "%s" lack %s. Check its splits\' class folders.',
                domain.name,
                quoted(lacking[:8]),
            )


def _load(
    domains: Sequence[Domain], size: int, decoding: Decoding, skip: bool, progress: OnProgress
) -> list[Loaded]:
    meter = Meter("reading", sum(len(domain.files) for domain in domains), progress)
    errors: list[UnreadableImage] = []
    loaded = [load(domain, size, meter, errors.append, decoding) for domain in domains]
    report_unreadable(errors, skip=skip)
    return loaded
