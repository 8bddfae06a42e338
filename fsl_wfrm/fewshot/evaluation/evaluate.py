"""Evaluating methods on the same episodes of one or more stores."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from fsl_wfrm.backbones import Backbone, Encoder, load_backbone, make_encoder
from fsl_wfrm.backbones.compiled import COMPILE_CHOICES, wants_compiling
from fsl_wfrm.backbones.text import text_fingerprint
from fsl_wfrm.episodes import Sampler, Store, open_store
from fsl_wfrm.episodes.opening import require_outside, source_for
from fsl_wfrm.episodes.sampling import ALL_WAY, PROTOCOLS, default_image_sampling
from fsl_wfrm.episodes.spec import split_name
from fsl_wfrm.errors import InputError, require_choice
from fsl_wfrm.fewshot.evaluation.episodes import Scorer, Task, count_passes
from fsl_wfrm.fewshot.evaluation.noise import require_attainable
from fsl_wfrm.fewshot.methods import paper as preset
from fsl_wfrm.fewshot.methods.choosing import PAPER, Methods, choose_rows
from fsl_wfrm.fewshot.methods.method import SEEN_DATASETS, Method, require_runnable
from fsl_wfrm.fewshot.methods.wording import Wording
from fsl_wfrm.results import Run, load_run
from fsl_wfrm.results.log import Score
from fsl_wfrm.results.manifest import Manifest, describe_launch, size_as_begun, stored_setting
from fsl_wfrm.results.recorder import Recorder
from fsl_wfrm.runtime.arguments import Names, Numbers, StrPath, existing_paths
from fsl_wfrm.runtime.arguments import names as listed
from fsl_wfrm.runtime.devices import (
    PRECISIONS,
    choose_device,
    choose_precision,
    device_name,
    explaining_overflow,
    own_modes,
)
from fsl_wfrm.runtime.memory import parse_size
from fsl_wfrm.runtime.progress import Meter, OnProgress, ignore_progress
from fsl_wfrm.runtime.shards import Shard
from fsl_wfrm.settings import BACKBONE, OtherNames, Prompts, Sampling, gather

logger = logging.getLogger(__name__)


def evaluate(
    stores: StrPath | Sequence[StrPath],
    methods: Methods = ("protonet", "ett", "fgsm-f", "wfrm"),
    episodes: int | None = None,
    out: StrPath | None = None,
    *,
    paper: bool = False,
    split: str = "test",
    protocol: str = "standard",
    way: int | None = None,
    shot: int | None = None,
    query: int | None = None,
    flat: bool = False,
    image_sampling: str | None = None,
    disjoint: bool = False,
    label_noise: float = 0.0,
    seed: int = 0,
    shard: str | None = None,
    backbone: StrPath | None = None,
    seen: Names | None = None,
    image_size: int | None = None,
    resize: str = "bicubic",
    prompt: Prompts = None,
    names: OtherNames = None,
    steps: Numbers | None = None,
    lr: Numbers | None = None,
    rho: Numbers | None = None,
    alpha: Numbers | None = None,
    sweep: Mapping[str, Any] | None = None,
    device: str = "auto",
    precision: str = "auto",
    compile: str = "auto",
    max_memory: str | int | None = None,
    progress: OnProgress = ignore_progress,
) -> Run:
    """Score every method on episodes 0 to `episodes` − 1 of every store.

    The result holds everything in the run folder, including earlier scores.

    Args:
        stores: Stores, class folders, zips or lists.
        methods: Names such as "wfrm" and "lora+wfrm", or a dictionary that names your own.
        episodes: How many of each store. By default 600, or 3 under the all-way protocol.
        out: The run folder. Each score is written as it ends, and those already there are not made
            again. With None, nothing is written.
        paper: Use the paper's backbone, pixels, image sampling and rates.
        split: "train", "val" or "test".
        protocol: "standard", "varying-way-5-shot", "5-way-1-shot" or "all-way".
        way: The classes in an episode. This and the next two default to Meta-Dataset's rule.
        shot: The support images of each class.
        query: The query images of each class.
        flat: Ignore the hierarchy of classes, such as alphabets.
        image_sampling: "uniform", or the official "buffer", which is the default with `paper`.
        disjoint: Draw episodes that share no image, while images last.
        label_noise: The share of each support set that gets wrong labels.
        seed: Fixes everything that is drawn at random.
        shard: "I/N" does every Nth episode, starting from I. torchrun's ranks are ignored.
        backbone: An alias, a timm name, a Hugging Face repository or a local path.
        seen: The datasets that the backbone was pretrained on. By default, ImageNet's.
        image_size: Pixels a side. By default the backbone's own if that is fixed, or else 224.
        resize: "bicubic" or "bilinear".
        prompt: A sentence with {} for a class's name, or several, for a CLIP or a SigLIP.
        names: Other words for the classes, as a dictionary or a CSV file.
        steps: Fine-tuning steps. This and the next three default to each method's own, and a
            sequence is swept.
        lr: The learning rate, or "paper" for the paper's rate on each dataset.
        rho: The perturbation's radius.
        alpha: The weight of the perturbed loss.
        sweep: The values of other fields of the parts, as in {"head.smoothing": [0, 0.1]}.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "bf16" or "fp16".
        compile: Whether to compile a ViT's block: "auto", "on" or "off".
        max_memory: A budget in bytes, or such as "4GB". By default, what is free.
        progress: Called with an object that has `task`, `done`, `total` and `note`.
    """
    sampling = vars(gather(Sampling, locals()))
    sampling["split"] = split_name(split)
    sampling["image_sampling"] = image_sampling or default_image_sampling(paper, disjoint)
    lr = PAPER if paper and lr is None else lr
    known = SEEN_DATASETS if seen is None else [n for n in listed("--seen", seen) if n != "none"]
    chosen = choose_rows(methods, known, sweep, steps=steps, lr=lr, rho=rho, alpha=alpha)
    paths, wording = existing_paths(stores), Wording(prompt, names)
    if not paths or not chosen:
        raise InputError("Give at least one store and one method.")
    if out is not None:
        require_outside(out, paths)
    own, memory_limit = Shard.parse(shard), parse_size(max_memory)
    require_choice("--compile", compile, COMPILE_CHOICES)
    resizing = _choose_resizing(resize, paper)
    hardware = choose_device(device)
    precision = choose_precision(precision, hardware, stored_setting(out, "precision"))
    if backbone is None:
        backbone = preset.BACKBONE if paper else BACKBONE
    if image_size is None:
        image_size = size_as_begun(stored_setting(out, "image_size"))

    with own_modes(hardware), explaining_overflow(PRECISIONS[precision]), ExitStack() as stack:
        weights = load_backbone(backbone, image_size)  # First, since opening a folder decodes it.
        image_size = image_size or weights.default_size
        encoder = make_encoder(weights, image_size, hardware, PRECISIONS[precision])
        for name, choice in chosen.items():
            require_runnable(name, choice.method, encoder)
        sources = [source_for(protocol, path) for path in paths]
        opened = [stack.enter_context(open_store(path, progress)) for path in sources]
        _require_distinct_names(opened)
        samplers = {store.name: Sampler(store, **sampling) for store in opened}
        require_attainable(label_noise, shot or PROTOCOLS[protocol][1])
        absent = [name for name in known if name not in samplers]
        if absent and seen is not None:
            logger.warning(
                "--seen names %s, but the datasets are %s.", ", ".join(absent), ", ".join(samplers)
            )
        counts = {name: sampler.count(episodes) for name, sampler in samplers.items()}
        if paper:
            preset.explain_weights(weights)
        described = {name: choice.describe() for name, choice in chosen.items()}
        embedded: dict[str, dict[str, Tensor]] = {name: {} for name in samplers}
        if named := [name for name, choice in chosen.items() if choice.method.reads_names]:
            embedded = _embed_names(samplers, wording, encoder)
            text_weights = text_fingerprint(weights)
            described |= {name: described[name] | {"text_weights": text_weights} for name in named}

        settings = (
            sampling | _describe_inputs(weights, image_size, resizing) | {"precision": precision}
        )
        if label_noise:
            settings["label_noise"] = float(label_noise)
        manifest = Manifest.of(
            settings=settings,
            datasets={store.name: _describe_data(store, protocol, wording) for store in opened},
            methods=described,
            planned={name: dict.fromkeys(chosen, count) for name, count in counts.items()},
            launches=[_describe_launch(opened, weights, encoder, own)],
        )
        recorder = None if out is None else stack.enter_context(Recorder(Path(out), manifest))
        done = recorder.done if recorder else set()
        work = []
        for name, sampler in samplers.items():
            rate = preset.rate(name) if any(c.has_paper_rate for c in chosen.values()) else None
            rows = {row: choice.on(name, rate) for row, choice in chosen.items()}
            indices = own.indices(counts[name])
            work.append(_remaining_tasks(name, sampler, rows, indices, done, label_noise))
        setting = (
            f"{weights.name} at {image_size} pixels, in {precision} on {device_name(hardware)}"
        )
        left = sum(len(task.methods) for tasks in work for task in tasks)
        beside = f", beside the {len(done)} already in {out}" if done else ""
        logger.info("%s. %d scores to make%s.", setting, left, beside)

        tuned = [method for tasks in work for task in tasks for method in task.tuned]
        if wants_compiling(compile, hardware, sum(method.schedule.steps for method in tuned)):
            encoder.compile()

        task = "evaluating" if own.count == 1 else f"shard {own}"
        meter = Meter(task, sum(map(count_passes, work)), progress)
        scores: list[Score] = []
        keep = recorder.append if recorder else scores.append
        for store, tasks in zip(opened, work, strict=True):
            own_names = embedded[store.name]
            for score in Scorer(store, tasks, encoder, memory_limit, meter, resizing, own_names):
                keep(score)
    return Run(manifest, scores) if out is None else load_run(out)


def _choose_resizing(resize: str, paper: bool) -> str:
    """The name that the run records."""
    require_choice("--resize", resize, ("bicubic", "bilinear"))
    if resize == "bicubic":
        return "paper" if paper else "squash"
    if paper:
        raise InputError("--paper has the paper's own bicubic resizing. Leave out --resize.")
    return resize


def _require_distinct_names(stores: Sequence[Store]) -> None:
    seen: dict[str, Store] = {}
    for store in stores:
        if seen.setdefault(store.name, store) is not store:
            raise InputError(
                f'{seen[store.name].path} and {store.path} are both named "{store.name}". Give '
                "only one, or convert one again with another --name."
            )


def _embed_names(
    samplers: Mapping[str, Sampler], wording: Wording, encoder: Encoder
) -> dict[str, dict[str, Tensor]]:
    """By dataset, and then by class."""
    wording.check_table(name for sampler in samplers.values() for name in sampler.classes)
    sentences = [own for sampler in samplers.values() for own in wording.sentences(sampler.classes)]
    logger.info('Reading the names of %d classes, as in "%s"', len(sentences), sentences[0][0])
    rows = iter(wording.embed(encoder, sentences))
    return {name: {own: next(rows) for own in s.classes} for name, s in samplers.items()}


def _remaining_tasks(
    dataset: str,
    sampler: Sampler,
    methods: dict[str, Method],
    indices: range,
    done: set[tuple[str, str, int]],
    label_noise: float,
) -> list[Task]:
    return [
        Task(sampler.episode(index), left, sampler.learning_seed(index), label_noise)
        for index in indices
        if (left := {n: m for n, m in methods.items() if (dataset, n, index) not in done})
    ]


def _describe_inputs(backbone: Backbone, image_size: int, resizing: str) -> dict[str, Any]:
    paper = resizing == "paper"
    return {
        "weights": backbone.fingerprint(),
        "image_size": image_size,
        "resize": resizing,
        "mean": [0.5] * 3 if paper else backbone.conventions.mean,
        "std": [0.5] * 3 if paper else backbone.conventions.std,
    }


def _describe_data(store: Store, protocol: str, wording: Wording) -> dict[str, Any]:
    """The wording is kept here, since each dataset of a report may have its own."""
    spec = store.spec
    described = {
        "fingerprint": store.fingerprint,
        "official": spec.official,
        "partial": spec.partial,
        "caveats": spec.caveats,
    }
    if protocol == ALL_WAY:
        splits = json.dumps(spec.image_splits, sort_keys=True)
        described["image_splits"] = hashlib.sha256(splits.encode()).hexdigest()
    return described | wording.stated()


def _describe_launch(
    stores: Sequence[Store], backbone: Backbone, encoder: Encoder, shard: Shard
) -> dict[str, Any]:
    return describe_launch(
        backbone=backbone.name,
        authors_checkpoint=preset.could_be_the_authors(backbone),
        stores=[str(store.path) for store in stores],
        shard=str(shard),
        device=device_name(encoder.device),
    )
