"""Which trainings a run is made of."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fsl_wfrm.dg.configurations import Method
from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.loading import Loaded
from fsl_wfrm.dg.jobs import Job, suffixes
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.dg.network.scoring import require_enough_to_fit
from fsl_wfrm.dg.recipes import Recipe
from fsl_wfrm.dg.selection import LEAVE_ONE_OUT, ORACLE, SOURCE
from fsl_wfrm.dg.trainer import Training
from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.folders import composed
from fsl_wfrm.results.domains import row_name
from fsl_wfrm.results.manifest import ALL_DOMAINS, DG, Manifest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    methods: Sequence[Method]
    held_out: Sequence[tuple[str, ...]]
    """The targets of each group of trainings. All other domains are that group's sources."""
    seed: int
    """The first of the recipe's seeds."""
    rules: tuple[str, ...]

    @property
    def targets(self) -> list[str]:
        return [name for group in self.held_out for name in group]

    def check(self, domains: Sequence[str]) -> None:
        """Refuse what cannot be trained, before any image is decoded."""
        if self.recipe.heterogeneous and self.rules != (SOURCE,):
            raise InputError("Other selection rules need shared classes. Use --selection source.")
        if () in self.held_out and ORACLE in self.rules:
            raise InputError("The oracle selects on a target. Leave it out with --target none.")
        sources = len(domains) - max(map(len, self.held_out))
        leaving = LEAVE_ONE_OUT in self.rules
        for method in self.methods:
            if self.recipe.frozen:
                self._check_frozen(method)
            for values in method.candidates(self.seed):
                configuration = method.configuration(values)
                least = configuration.algorithm.least_sources() + (1 if leaving else 0)
                if sources < least:
                    selection = " with leave-one-out selection" if leaving else ""
                    raise InputError(
                        f"{method.label}{selection} needs at least {least} source domain(s), but "
                        f"there are {sources}. Add domains."
                    )
                configuration.schedule.batch_sizes(len(domains) - min(map(len, self.held_out)))
                configuration.algorithm.check(domains, method.width)

    def jobs(self, domains: Sequence[Loaded]) -> Iterator[Job]:
        """In an order that depends on the settings alone, so that shards agree on it."""
        for index, names in product(range(self.recipe.seeds), self.held_out):
            seed = self.seed + index
            sources, targets = self._divide(domains, names, seed)
            copies = {target.name: _count_copies(target, sources) for target in targets}
            for method in self.methods:
                candidates = method.candidates(seed)
                for number, values in enumerate(candidates):
                    configuration = method.configuration(values)
                    training = Training.of(configuration, sources, seed, self.recipe.heterogeneous)
                    may_fail = len(candidates) > 1
                    yield Job(
                        method.name,
                        index,
                        number,
                        values,
                        training,
                        targets,
                        copies,
                        self.rules,
                        may_fail,
                    )

    def _check_frozen(self, method: Method) -> None:
        wants_pixels = {
            method.label: method.algorithm.needs == "pixels",
            method.perturbation: method.perturbation.endswith("-pixels"),
            "--augmentation": method.given.get("augmentation", ["none"]) != ["none"],
        }
        if needing_pixels := [name for name, wants in wants_pixels.items() if wants]:
            raise InputError(
                f"{needing_pixels[0]} changes pixels, but this recipe encodes each image once. "
                "Leave it out, or use another --recipe."
            )
        if self.recipe.heterogeneous:
            raise InputError(
                "With a frozen backbone, sources can teach a target with other classes nothing. "
                "Use another --recipe, in which --algorithm pretrained scores a backbone as it is."
            )

    def _divide(
        self, domains: Sequence[Loaded], names: tuple[str, ...], seed: int
    ) -> tuple[list[Split], tuple[Split, ...]]:
        """The sources, and the targets with these `names`."""
        sources = [data for data in domains if data.domain.name not in names]
        targets = [data for data in domains if data.domain.name in names]
        official = self.recipe.splits == "official"
        parts = Domain.official_parts if official else Domain.domainbed_parts
        shared: tuple[str, ...] = ()
        target_parts = Domain.probe_parts
        if not self.recipe.heterogeneous:
            shared = tuple(sorted({name for data in sources for name in data.domain.classes}))
            target_parts = parts
        scored = tuple(Split(data, *target_parts(data.domain, seed), shared) for data in targets)
        if self.recipe.heterogeneous:
            for target in scored:
                require_enough_to_fit(target)
        return [Split(data, *parts(data.domain, seed), shared) for data in sources], scored


def _count_copies(target: Split, sources: Sequence[Split]) -> int:
    """Its scored images that a source trains or validates on. If that is most, it is refused."""
    scored = Counter(target.data.digests[row] for row in target.test)
    shared = {
        source.name: scored.keys()
        & {source.data.digests[row] for row in (*source.train, *source.val)}
        for source in sources
    }
    copies = sum(scored[digest] for digest in set().union(*shared.values()))
    if copies > scored.total() / 2:
        holders = quoted(name for name, digests in shared.items() if digests)
        raise InputError(
            f'{copies} of the {scored.total()} images to score in "{target.name}" are also in '
            f"{holders}, so it is not an unseen domain. Remove the copies, or choose another "
            "--target."
        )
    return copies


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
    keywords = names - set(known)  # A domain may itself be named "all" or "none".
    if names == {"all"} or "all" in keywords:
        if together:
            raise InputError(f"Name the held-out domains with --target, from: {', '.join(known)}.")
        names = set(known)
    if unknown := keywords - {"all", "none"}:
        raise InputError(
            f'Unknown target "{min(unknown)}". Choose from: {", ".join(known)}, all or none.'
        )
    targets = [name for name in known if name in names]
    groups: list[tuple[str, ...]]
    groups = [tuple(targets)] if together and targets else [(name,) for name in targets]
    if "none" not in keywords:
        return groups
    if ALL_DOMAINS in known:
        raise InputError(f'--target none calls its rows "{ALL_DOMAINS}". Rename that domain.')
    if together and targets:
        raise InputError("With --heterogeneous, give --target none alone, and its own --out.")
    return [*groups, ()]


def describe_run(
    plan: Plan,
    domains: Sequence[Loaded],
    extractor: Extractor,
    precision: str,
    layout: str,
    launch: dict[str, Any],
) -> Manifest:
    recipe, targets = plan.recipe, plan.targets
    by_name = {data.domain.name: data for data in domains}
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
    tuned = "offsets" if extractor.backbone.is_plain_vit else ",".join(extractor.tune) or "all"
    methods = {
        row_name(method.name, suffix): method.describe()
        for suffix in suffixes(plan.rules, recipe.heterogeneous and bool(targets))
        for method in plan.methods
    }
    return Manifest.of(
        settings={
            "mode": DG,
            "heterogeneous": recipe.heterogeneous,
            "domains": {
                name: data.fingerprint
                for name, data in by_name.items()
                if not (recipe.heterogeneous and name in targets)
            },
            "splits": recipe.splits,
            "seed": plan.seed,
            "weights": extractor.fingerprint(),
            "tune": "none" if recipe.frozen else tuned,
            "image_size": extractor.image_size,
            "mean": extractor.backbone.conventions.mean,
            "std": extractor.backbone.conventions.std,
            "precision": precision,
        },
        datasets=datasets,
        methods=methods,
        planned={name: dict.fromkeys(methods, recipe.seeds) for name in datasets},
        launches=[launch],
    )
