"""Which trainings a run is made of."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fsl_wfrm.dg.configurations import Family
from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.loading import Loaded
from fsl_wfrm.dg.heterogeneous import require_enough_to_fit
from fsl_wfrm.dg.jobs import Job, suffixes
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.dg.selection import LEAVE_ONE_OUT, ORACLE, SOURCE
from fsl_wfrm.dg.trainer import Training, Workshop
from fsl_wfrm.errors import InputError
from fsl_wfrm.images.folders import composed
from fsl_wfrm.results.domains import row_name
from fsl_wfrm.results.manifest import ALL_DOMAINS, DG, Manifest

logger = logging.getLogger(__name__)

SPLITS = {"official": Domain.official_parts, "domainbed": Domain.domainbed_parts}


@dataclass(frozen=True)
class Plan:
    families: Sequence[Family]
    held_out: Sequence[tuple[str, ...]]
    """The targets of each group of trainings. All other domains are that group's sources."""
    seeds: range
    splits: str
    rules: tuple[str, ...]
    heterogeneous: bool

    def check(self, domains: Sequence[str]) -> None:
        """Refuse what cannot be trained, before any image is decoded."""
        if self.heterogeneous and self.rules != (SOURCE,):
            raise InputError("Other selection rules need shared classes. Use --selection source.")
        if () in self.held_out and ORACLE in self.rules:
            raise InputError("The oracle selects on a target. Leave it out with --target none.")
        sources = len(domains) - max(map(len, self.held_out))
        leaving = LEAVE_ONE_OUT in self.rules
        for family in self.families:
            if family.recipe.frozen:
                self._check_frozen(family)
            for values in family.configurations(self.seeds.start):
                method = family.method(values)
                if sources < (least := method.algorithm.least_sources() + leaving):
                    raise InputError(
                        f"{family.label}{' with leave-one-out selection' * leaving} needs at "
                        f"least {least} source domain(s), but there are {sources}. Add domains."
                    )
                method.schedule.batch_sizes(len(domains) - min(map(len, self.held_out)))
                method.algorithm.check(domains, family.width)

    def jobs(self, domains: Sequence[Loaded]) -> Iterator[Job]:
        """In an order that depends on the settings alone, so that shards agree on it."""
        for index, seed in enumerate(self.seeds):
            for names in self.held_out:
                splits = [self._split(data, seed, data.domain.name in names) for data in domains]
                if not self.heterogeneous:
                    shared = {c for own in splits if own.name not in names for c in own.classes}
                    splits = [replace(split, shared=tuple(sorted(shared))) for split in splits]
                sources = [split for split in splits if split.name not in names]
                targets = tuple(split for name in names for split in splits if split.name == name)
                for family in self.families:
                    configurations = family.configurations(seed)
                    for number, values in enumerate(configurations):
                        yield Job(
                            family.name,
                            index,
                            number,
                            values,
                            Training.of(family.method(values), sources, seed),
                            targets,
                            self.rules,
                            self.heterogeneous,
                            may_fail=len(configurations) > 1,
                        )

    def _check_frozen(self, family: Family) -> None:
        wants_pixels = {
            family.label: family.algorithm.needs == "pixels",
            family.perturbation: family.perturbation.endswith("-pixels"),
            "--augmentation": family.given.get("augmentation", ["none"]) != ["none"],
        }
        for name in filter(wants_pixels.get, wants_pixels):
            raise InputError(
                f"{name} changes pixels, but this recipe encodes each image once. Leave it out, or "
                "use another --recipe."
            )
        if self.heterogeneous:
            raise InputError(
                "With a frozen backbone, sources can teach a target with other classes nothing. "
                "Use another --recipe, in which --algorithm pretrained scores a backbone as it is."
            )

    def _split(self, data: Loaded, seed: int, is_target: bool) -> Split:
        if not (self.heterogeneous and is_target):
            return Split(data, SPLITS[self.splits](data.domain, seed))
        target = Split(data, data.domain.probe_parts(seed))
        require_enough_to_fit(target)
        return target


def require_unseen(extractor: Extractor, targets: Sequence[Loaded]) -> None:
    """An extractor from an earlier run remembers its sources, which are no test of it."""
    for target, (name, fingerprint) in product(targets, extractor.seen):
        if fingerprint == target.fingerprint:
            raise InputError(
                f'The backbone was trained on "{target.domain.name}", so that cannot be its '
                "target. Choose another --target or --backbone."
            )
        if name == target.domain.name:
            logger.warning(
                '%s was trained on a domain named "%s" too. If they share images, the score is '
                "not of an unseen domain.",
                extractor.backbone.name,
                name,
            )


def held_out(wanted: Sequence[str], known: Sequence[str], together: bool) -> list[tuple[str, ...]]:
    """The targets of each group of trainings. "all" is each domain in turn; "none" is empty."""
    names = {composed(name) for name in wanted or ["all"]}
    if names == {"all"} or "all" in names - set(known):
        if together:
            raise InputError(f"Name the held-out domains with --target, from: {', '.join(known)}.")
        names = names - {"all"} | set(known)
    for name in sorted(names - {*known, "none"}):
        raise InputError(f'Unknown target "{name}". Choose from: {", ".join(known)}, all or none.')
    targets = [name for name in known if name in names]
    groups: list[tuple[str, ...]]
    groups = [tuple(targets)] if together and targets else [(name,) for name in targets]
    if "none" not in names - set(known):
        return groups
    if ALL_DOMAINS in known:
        raise InputError(f'--target none calls its rows "{ALL_DOMAINS}". Rename that domain.')
    if together and targets:
        raise InputError("With --heterogeneous, give --target none alone, and its own --out.")
    return [*groups, ()]


def describe_run(
    plan: Plan,
    domains: Sequence[Loaded],
    workshop: Workshop,
    precision: str,
    layout: str,
    launch: dict[str, Any],
) -> Manifest:
    extractor, by_name = workshop.extractor, {data.domain.name: data for data in domains}
    targets = [name for group in plan.held_out for name in group]
    datasets = {
        name: {
            "fingerprint": by_name[name].fingerprint,
            "classes": by_name[name].domain.classes,
            "decathlon": layout == "decathlon",
        }
        for name in targets
    }
    if () in plan.held_out:
        classes = sorted({name for data in domains for name in data.domain.classes})
        datasets[ALL_DOMAINS] = {"classes": classes, "held_out": False}
    tuned = "offsets" if extractor.backbone.is_plain_vit else ",".join(workshop.tune) or "all"
    methods = {
        row_name(family.name, suffix): family.describe()
        for suffix in suffixes(plan.rules, plan.heterogeneous and bool(targets))
        for family in plan.families
    }
    return Manifest.of(
        settings={
            "mode": DG,
            "heterogeneous": plan.heterogeneous,
            "domains": {
                name: data.fingerprint
                for name, data in by_name.items()
                if not (plan.heterogeneous and name in targets)
            },
            "splits": plan.splits,
            "seed": plan.seeds.start,
            "weights": extractor.fingerprint(),
            "tune": "none" if plan.families[0].recipe.frozen else tuned,
            "image_size": extractor.image_size,
            "mean": extractor.backbone.conventions.mean,
            "std": extractor.backbone.conventions.std,
            "precision": precision,
        },
        datasets=datasets,
        methods=methods,
        planned={name: dict.fromkeys(methods, len(plan.seeds)) for name in datasets},
        launches=[launch],
    )
