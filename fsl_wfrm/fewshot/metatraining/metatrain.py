"""From stores' training splits to weights that `--backbone` loads."""

import logging
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.backbones.compiled import COMPILE_CHOICES, wants_compiling
from fsl_wfrm.backbones.metatrained import BackboneFile
from fsl_wfrm.episodes import open_store
from fsl_wfrm.episodes.opening import require_outside
from fsl_wfrm.errors import InputError, require_choice, require_integer, require_positive
from fsl_wfrm.fewshot.evaluation.episodes import episodes_ahead
from fsl_wfrm.fewshot.metatraining.recipes import META_RECIPES, PMF_WARM_UP
from fsl_wfrm.fewshot.metatraining.sources import Sources
from fsl_wfrm.fewshot.metatraining.trainer import MetaTrainer
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.results.manifest import differences, size_as_begun
from fsl_wfrm.runtime.arguments import StrPath, as_json, existing_paths
from fsl_wfrm.runtime.atomic import is_of_kind, replacing, require_writable
from fsl_wfrm.runtime.checkpoint import Checkpoint
from fsl_wfrm.runtime.devices import (
    PRECISIONS,
    choose_device,
    choose_precision,
    explaining_overflow,
    own_modes,
)
from fsl_wfrm.runtime.memory import parse_size
from fsl_wfrm.runtime.parallel import map_ahead
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress
from fsl_wfrm.settings import BACKBONE
from fsl_wfrm.version import __version__

logger = logging.getLogger(__name__)

HEADS = {"cosine": "protonet", "euclidean": "protonet-euclidean"}
CHECKPOINT_SECONDS = 120


@dataclass(frozen=True)
class MetaTraining:
    path: Path
    validations: dict[int, float]
    """Accuracy in percent, by the number of episodes trained on. At 0 are the original weights."""
    selected: int
    """After how many episodes the weights in `path` were taken."""


def metatrain(
    store: StrPath | Iterable[StrPath],
    out: StrPath,
    episodes: int = 2000,
    *,
    recipe: str = "plain",
    head: str = "cosine",
    lr: float | None = None,
    validate_every: int = 200,
    validation_episodes: int = 100,
    protocol: str = "standard",
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    flat: bool = False,
    seed: int = 0,
    backbone: StrPath = BACKBONE,
    image_size: int | None = None,
    device: str = "auto",
    precision: str = "auto",
    compile: str = "auto",
    max_memory: str | int | None = None,
    overwrite: bool = False,
    progress: OnProgress = ignore_progress,
) -> MetaTraining:
    """Train a backbone as a ProtoNet, and write the weights that validate best to `out`.

    The result has its `path`, the `validations` in percent, and the `selected` episode.

    Args:
        store: One store, folder or zip with train and val splits, or several.
        out: The weights to write. The same call resumes an interrupted training.
        episodes: The training episodes over all stores, with one step on each.
        recipe: "plain" or "pmf".
        head: "cosine", or the original ProtoNet's "euclidean".
        lr: The highest learning rate. By default, the recipe's.
        validate_every: The episodes between validations.
        validation_episodes: The episodes of each store in a validation.
        protocol: "standard", "varying-way-5-shot" or "5-way-1-shot".
        way: The classes in an episode. This and the next two default to Meta-Dataset's rule.
        shot: The support images of each class.
        query: The query images of each class.
        flat: Ignore the hierarchy of classes, such as alphabets.
        seed: Fixes everything that is drawn at random.
        backbone: The plain ViT to start from.
        image_size: Pixels a side. By default the backbone's own if that is fixed, or else 224.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        compile: Whether to compile a ViT's block: "auto", "on" or "off".
        max_memory: A budget in bytes, or such as "4GB". By default, what is free.
        overwrite: Replace a training that had other settings.
        progress: Called with an object that has `task`, `done`, `total` and `note`.
    """
    paths = existing_paths(store)
    if not paths:
        raise InputError("Give at least one store to train on.")
    require_choice("recipe", recipe, META_RECIPES)
    require_choice("head", head, HEADS)
    if META_RECIPES[recipe].learned_scale is not None and head != "cosine":
        raise InputError(f"--recipe {recipe} learns a scale for cosines. Leave out --head.")
    lr = META_RECIPES[recipe].lr if lr is None else lr
    require_choice("--compile", compile, COMPILE_CHOICES)
    require_positive("--lr", lr)
    require_integer("--episodes", episodes, 1)
    require_integer("--validate-every", validate_every, 1, math.inf)
    require_integer("--validation-episodes", validation_episodes, 1, 100_000)
    path, limit, hardware = Path(out), parse_size(max_memory), choose_device(device)
    require_outside(path, paths)
    require_writable(path, inputs=[*paths, backbone], kind="a backbone")
    checkpoint = Checkpoint(path.with_name(f"{path.name}.checkpoint"), CHECKPOINT_SECONDS)
    require_writable(checkpoint.path, kind="a checkpoint")
    sampling: dict[str, Any] = {"protocol": protocol, "way": way, "shot": shot, "query": query}
    sampling |= {"flat": flat, "seed": seed}
    training, state = _finished(path, overwrite), checkpoint.read()
    for earlier in filter(None, (training, state)):
        earlier["settings"].setdefault("recipe", "plain")  # Older files name no recipe.
    previous = None if overwrite else state or training
    begun = previous["settings"] if previous else {}
    precision = choose_precision(precision, hardware, begun.get("precision"))
    if image_size is None:
        image_size = size_as_begun(begun.get("image_size"))

    with own_modes(hardware), explaining_overflow(PRECISIONS[precision]), ExitStack() as stack:
        start = load_backbone(backbone, image_size)  # First, since opening a folder decodes it.
        image_size = image_size or start.default_size
        if not start.is_plain_vit:
            raise InputError(f'Meta-training needs a plain ViT, which "{start.name}" is not.')
        sources = Sources([stack.enter_context(open_store(p, progress)) for p in paths], sampling)
        settings = as_json(
            {"data": sources.fingerprint, "weights": start.fingerprint(), "recipe": recipe}
            | {"head": head, "lr": lr, "episodes": episodes, "validate_every": validate_every}
            | {"validation_episodes": validation_episodes, **sampling}
            | {"image_size": image_size, "precision": precision}
        )
        if recipe == "pmf" and episodes < 20 * PMF_WARM_UP:
            settings["warm_up"] = PMF_WARM_UP  # A training without it warmed up for a twentieth.
        if training and (training["settings"] == settings or not overwrite):
            _require_same(path, training["settings"], settings)
            logger.info("%s is already trained.", path)
            return _result(path, training)

        temporary = stack.enter_context(replacing(path, "a backbone", alone=True))
        encoder = make_encoder(start, image_size, hardware, PRECISIONS[precision])
        trainer = MetaTrainer(start, encoder, METHODS[HEADS[head]], META_RECIPES[recipe], limit)
        if state and not (overwrite and state["settings"] != settings):
            _require_same(checkpoint.path, state["settings"], settings)
            trainer.restore(state)
            logger.info("Resuming after episode %d.", trainer.done)
        if wants_compiling(compile, hardware, episodes - trainer.done):
            encoder.compile()

        def save() -> None:
            if checkpoint.is_due():
                checkpoint.write({"settings": settings, **trainer.state()})

        _train(trainer, sources, settings, save, progress)
        training = {
            "store": ", ".join(sorted(data.name for data in sources.stores)),
            "settings": settings,
            "validations": list(trainer.validations.items()),
            "selected": trainer.selected,
            "version": __version__,
        }
        BackboneFile(trainer.best, start.conventions, training).write(temporary)
    checkpoint.path.unlink(missing_ok=True)
    if not trainer.selected:
        logger.warning("Training never beat the original weights, so %s holds those.", path)
    return _result(path, training)


def _train(
    trainer: MetaTrainer,
    sources: Sources,
    settings: dict[str, Any],
    save: Callable[[], None],
    progress: OnProgress,
) -> None:
    count, recipe = settings["episodes"], trainer.recipe
    validation_episodes = sources.validation_episodes(settings["validation_episodes"])
    load = partial(sources.load, size=trainer.encoder.image_size, augmentation=recipe.augmentation)
    meter = Meter("meta-training", count - trainer.done, progress)
    if not trainer.validations:
        trainer.validate(validation_episodes)
    left = range(trainer.done, count)
    with closing(map_ahead(load, left, episodes_ahead(trainer.encoder.device))) as loaded:
        for episode, pixels in loaded:
            loss = trainer.step(episode, pixels, recipe.rate(settings["lr"], trainer.done, count))
            if trainer.done % settings["validate_every"] == 0 or trainer.done == count:
                trainer.validate(validation_episodes)
            save()
            best = trainer.validations[trainer.selected]
            meter.note = f"episode {trainer.done}, loss {loss:.3f}, best validation {best:.2f}%"
            meter.advance(1)


def _finished(path: Path, overwrite: bool) -> dict[str, Any] | None:
    """How the weights that are already at `path` were trained."""
    try:
        return (
            BackboneFile.read(path).training
            if path.is_file() and is_of_kind(path, "a backbone")
            else None
        )
    except InputError:
        if not overwrite:
            raise
        return None


def _require_same(path: Path, stored: dict[str, Any], settings: dict[str, Any]) -> None:
    if found := list(differences("", stored, settings)):
        raise InputError(
            f"{path} was made differently from this training: {'; '.join(found)}. Use its "
            "settings, another --out, or --overwrite."
        )


def _result(path: Path, training: dict[str, Any]) -> MetaTraining:
    return MetaTraining(path, dict(training["validations"]), training["selected"])
