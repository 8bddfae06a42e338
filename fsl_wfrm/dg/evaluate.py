"""Leave-one-domain-out evaluation, from paths and flags to a run folder."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fsl_wfrm.backbones.loading import RANDOM
from fsl_wfrm.dg.algorithms.choosing import Algorithms, Options
from fsl_wfrm.dg.configurations import choose_methods
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.layouts import check_shared_classes, read_domains, recognise
from fsl_wfrm.dg.domains.loading import Loaded, load, settled, with_stores
from fsl_wfrm.dg.jobs import Job, Worker
from fsl_wfrm.dg.network.backbones import choose_extractor
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.dg.network.frozen import with_features
from fsl_wfrm.dg.plan import Plan, describe_run, held_out, require_unseen
from fsl_wfrm.dg.recipes import Recipe, choose_recipe
from fsl_wfrm.dg.selection import RULES
from fsl_wfrm.dg.trainer import repeatable
from fsl_wfrm.errors import (
    DivergenceError,
    explaining_memory,
    quoted,
    require_between,
    require_integer,
)
from fsl_wfrm.images.decoding import UnreadableImage
from fsl_wfrm.images.labelled import report_unreadable, require_two_classes
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.results import load_run
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.manifest import describe_launch, size_as_begun, stored_setting
from fsl_wfrm.results.recorder import Recorder
from fsl_wfrm.runtime.arguments import (
    Names,
    Numbers,
    StrPath,
    choices,
    existing_paths,
    names,
)
from fsl_wfrm.runtime.devices import (
    PRECISIONS,
    choose_device,
    choose_precision,
    device_name,
    explaining_overflow,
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

    None means the recipe's value. Where a number may be a sequence, `selection` chooses among them.

    Args:
        data: A folder or zip of domains, or a path for each domain.
        out: The run folder. What is already there is not done again.
        algorithm: Names such as "erm" and "sam", or a dictionary that names your own.
        perturbation: Any of "none", "wfrm", "fgsm" and "pgd", and "wfrm-pixels" and its like.
        target: The domains to hold out, or "none". By default, each in turn.
        recipe: The named settings to start from, such as "frozen" or "domainbed".
        heterogeneous: Every domain has its own classes, and the targets are held out together.
        seed: The first seed.
        seeds: How many seeds.
        selection: Any of "source", "leave-one-out" and "oracle", which sees the target.
        search: The configurations in each random search.
        splits: "official" or "domainbed".
        backbone: As in `evaluate`, or "alexnet", "convnet", "domainbed-convnet" or a model of `dg`.
        weights: A file in place of the backbone's download, or "random".
        tune: "all", "offsets", or the names of the parts to train.
        image_size: Pixels a side.
        steps: The length of a training.
        epochs: The same, in passes over the sources.
        batch_size: The images of each source in a step.
        validate_every: The steps between validations.
        optimiser: "sgd", "adam" or "amsgrad".
        augmentation: "none", "standard", "domainbed" or "shift".
        freeze_batch_norm: Keep the statistics that the network starts with.
        lr: The learning rate.
        weight_decay: The decay of all weights.
        classifier_weight_decay: The classifier's own decay.
        dropout: The share of the features to drop.
        rho: The perturbation's radius.
        alpha: The weight of the perturbed loss.
        clamp: Pass perturbed features through a ReLU, as the authors' code does.
        options: The algorithms' own, as in {"sam.radius": [0.05, 0.1]}.
        skip_unreadable: Leave out images that cannot be read.
        allow_truncated: Read cut files as far as they go.
        pixel_range: The values of black and white, such as (0, 1023).
        bands: The bands to use, counted from 1, such as (4, 3, 2).
        shard: "I/N" does every Nth training, starting from I. torchrun's ranks are ignored.
        checkpoint_seconds: The time between checkpoints.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        progress: Called with an object that has `task`, `done`, `total` and `note`.
    """
    flags = locals() | {"clamp": clamp or None}
    if weights == RANDOM and freeze_batch_norm is None:
        flags["freeze_batch_norm"] = False  # There are no statistics worth keeping.
    paths = existing_paths(data)
    layout = recognise(paths)
    heterogeneous = None if heterogeneous is None else bool(heterogeneous)
    preset = choose_recipe(
        recipe, layout, heterogeneous=heterogeneous, splits=splits, seeds=seeds, search=search
    )
    methods = choose_methods(preset, algorithm, perturbation, options, flags)
    rules = tuple(choices("selection", selection, RULES))
    require_integer("--seed", seed, 0, math.inf)
    require_between("--checkpoint-seconds", checkpoint_seconds, 0)
    decoding = with_stores(Decoding.of(pixel_range, bands, truncated=bool(allow_truncated)), paths)
    own, hardware = Shard.parse(shard), choose_device(device)
    precision = choose_precision(precision, hardware, stored_setting(out, "precision"))
    if image_size is None and preset.image_size is None:
        image_size = size_as_begun(stored_setting(out, "image_size"))

    with own_modes(hardware), repeatable(hardware), ExitStack() as stack:
        domains, groups = _open(paths, layout, preset, target, stack)
        extractor = choose_extractor(preset, backbone, weights, tune, image_size)
        width, pixels = extractor.build().width, 3 * extractor.image_size**2
        methods = [replace(method, width=width, pixels=pixels) for method in methods]
        plan = Plan(preset, methods, groups, seed, rules)
        plan.check([domain.name for domain in domains])

        loaded = _load(domains, extractor.image_size, decoding, skip_unreadable, progress)
        require_unseen(extractor, [data for data in loaded if data.domain.name in plan.targets])
        jobs = list(plan.jobs(loaded))
        launch = describe_launch(
            backbone=extractor.backbone.name,
            recipe=preset.name,
            data=[str(path) for path in paths],
            shard=str(own),
            device=device_name(hardware),
        )
        manifest = describe_run(plan, loaded, extractor, precision, layout, launch)
        extractor = replace(extractor, device=hardware, dtype=PRECISIONS[precision])
        with Recorder(Path(out), manifest) as recorder, explaining_overflow(extractor.dtype):
            _train(plan, jobs, loaded, extractor, recorder, own, checkpoint_seconds, progress)
    run = load_run(out)
    assert isinstance(run, DomainRun)
    if own.count == 1 and not run.summary():
        raise DivergenceError("Every training diverged. Lower --lr or --rho, with another --out.")
    return run


def _open(
    paths: Sequence[Path], layout: str, recipe: Recipe, target: Names | None, stack: ExitStack
) -> tuple[list[Domain], list[tuple[str, ...]]]:
    """The domains, with no image yet decoded, and the targets of each group of trainings."""
    domains = read_domains(paths, stack, dealt=recipe.splits == "domainbed")
    wanted = list(recipe.targets) if target is None else names("--target", target)
    groups = held_out(wanted, [domain.name for domain in domains], recipe.heterogeneous)
    if layout == "decathlon":  # The challenge's targets never serve as sources.
        unused = set(recipe.targets).difference(*groups)
        domains = [domain for domain in domains if domain.name not in unused]
    if not recipe.heterogeneous:
        check_shared_classes(domains)
    for domain in domains:
        require_two_classes(f'The domain "{domain.name}"', domain.classes)
        if lacking := domain.untrained_classes():
            logger.warning(
                'The training images of "%s" lack %s. Check its splits\' class folders.',
                domain.name,
                quoted(lacking[:8]),
            )
    return domains, groups


def _load(
    domains: Sequence[Domain], size: int, decoding: Decoding, skip: bool, progress: OnProgress
) -> list[Loaded]:
    meter = Meter("reading", sum(len(domain.files) for domain in domains), progress)
    errors: list[UnreadableImage] = []
    decoding = settled(decoding, domains)
    loaded = [load(domain, size, meter, errors.append, decoding) for domain in domains]
    report_unreadable(errors, skip=skip)
    return loaded


def _train(
    plan: Plan,
    jobs: list[Job],
    loaded: Sequence[Loaded],
    extractor: Extractor,
    recorder: Recorder,
    shard: Shard,
    checkpoint_seconds: float,
    progress: OnProgress,
) -> None:
    """Do those of the shard's jobs that the run lacks."""
    recipe = plan.recipe
    left = [i for i in shard.indices(len(jobs)) if not jobs[i].keys() <= recorder.done]
    network = f"{extractor.backbone.name} at {extractor.image_size} pixels"
    hardware = f"in {recorder.settings['precision']} on {device_name(extractor.device)}"
    count = f"{len(left)} of {len(jobs)}"
    logger.info(
        "Recipe %s: %s, %s. %s trainings to do here.", recipe.name, network, hardware, count
    )
    if recipe.heterogeneous:
        logger.info("The sources are %s.", quoted(s.name for s in jobs[0].training.sources))
    unsplit = [data.domain.name for data in loaded if not data.domain.official]
    if unsplit and recipe.splits == "official":
        logger.info(
            "These have no splits of their own, so are split at random: %s.", quoted(unsplit)
        )

    if recipe.frozen and left:
        with explaining_memory("encoding the images", "Lower --image-size"):
            loaded = with_features(loaded, extractor, recorder, checkpoint_seconds, progress)
        jobs = list(plan.jobs(loaded))
    task = "training" if shard.count == 1 else f"shard {shard}"
    meter = Meter(task, sum(jobs[i].cost() for i in left), progress)
    worker = Worker(jobs, extractor, recorder, meter, checkpoint_seconds)
    for index in left:
        with explaining_memory(f"training {jobs[index]}", "Lower --batch-size or --image-size"):
            worker.do(jobs[index])
