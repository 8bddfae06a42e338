"""Does what `fit` prints hold on other objects, and does --reject keep its promise?

Each support set goes through the real `Fitter`, with features that are encoded once.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.support_sets import TUNING, WITHOUT_COPIES, ImageSet, draw, load
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.fewshot.labelling.choosing import choose
from fsl_wfrm.fewshot.labelling.sketch import sketch, sketch_widths
from fsl_wfrm.model.scorecard import calibration_error, reliability
from fsl_wfrm.report.tables import markdown

REJECT = 0.05
# The objects in each class, and whether their groups are given.
WITH_COPIES = {
    "tiles": (3, False),
    "boards": (12, False),
    "flowers+copies": (4, False),
    "gtsrb": (3, True),
}
SEEDS, SUGGESTED = 2, 12


@dataclass
class Bench:
    """One backbone, and the sets as it sees them."""

    fitter: Fitter
    sets: dict[str, ImageSet]

    def fit(self, name: str, rows: Tensor, support: SupportSet) -> "Trial":
        features = self.sets[name].features[rows[list(support.positions)]]
        return Trial(self, name, support, self.fitter.start(support, features).instant)


class Trial:
    def __init__(self, bench: Bench, name: str, support: SupportSet, instant) -> None:
        self.bench, self.images, self.instant = bench, bench.sets[name], instant
        self.classes = torch.tensor(support.classes)

    def logits(self, features: Tensor) -> Tensor:
        return self.instant.fitted.logits(self.bench.fitter.frozen.tapped(features))

    def hits(self, rows: Tensor) -> Tensor:
        guesses = self.classes[self.logits(self.images.features[rows]).argmax(dim=1)]
        return guesses == self.images.labels[rows]

    def accuracy(self, rows: Tensor) -> float:
        """The mean over the classes, which have as many objects each in the support set."""
        hits, labels = self.hits(rows).float(), self.images.labels[rows]
        return 100 * float(np.mean([hits[labels == label].mean() for label in labels.unique()]))

    def confidences(self, rows: Tensor) -> Tensor:
        logits = self.logits(self.images.features[rows]) / self.instant.calibration.temperature
        return logits.softmax(dim=1).amax(dim=1)

    def rejected(self, features: Tensor) -> float:
        taps = self.bench.fitter.frozen.tapped(features)
        familiarity = self.instant.calibration.familiarity(self.logits(features), taps)
        return 100 * float((familiarity < REJECT).float().mean())


def support_of(images: ImageSet, rows: Tensor, groups: str) -> SupportSet:
    """`groups` is "auto", "none" or "given"."""
    given = list(map(str, images.groups[rows].tolist())) if groups == "given" else None
    pixels, labels = images.pixels[rows].numpy(), images.labels[rows].tolist()
    size = pixels.shape[1]
    return SupportSet.of(list(pixels), labels, size, groups=given, is_grouped=groups != "none")


def estimates(benches: dict[str, Bench], sets: dict[str, tuple[int, bool]], draws: int) -> str:
    found = defaultdict(list)
    for name, (objects, are_given) in sets.items():
        images = next(iter(benches.values())).sets[name]
        for seed in range(draws):
            rows, rest = draw(images, objects, seed, way=None if name in WITH_COPIES else 5)
            supports = [
                support_of(images, rows, g) for g in ("none", "given" if are_given else "auto")
            ]
            for backbone, bench in benches.items():
                before, after = (bench.fit(name, rows, support) for support in supports)
                row = []
                for trial in (before, after):
                    row += [trial.instant.held_out.estimate().accuracy, trial.accuracy(rest)]
                low, high = after.instant.held_out.estimate().interval
                kept = 100 - after.rejected(after.images.features[rest])
                found[backbone, name].append([*row, 100 * (low <= row[-1] <= high), kept])
    lines = [["Backbone", "Set", "No groups: printed", "True", "Groups: printed", "True"]]
    lines[0] += ["Covered", "Kept"]
    for backbone in benches:
        means = {name: np.mean(found[backbone, name], axis=0) for name in sets}
        means["Mean"] = np.mean(list(means.values()), axis=0)
        lines += [[backbone, name, *(f"{n:.1f}" for n in row)] for name, row in means.items()]
    return markdown(lines, left=2)


def suggested(bench: Bench, name: str, seed: int) -> tuple[Tensor, Tensor]:
    """A few random labels, and those that `suggest` then picks from half of the other objects."""
    images = bench.sets[name]
    seeds, rest = draw(images, SEEDS, seed, way=5)
    in_pool = images.groups[rest] % 2 == 0
    rows = torch.cat([seeds, rest[in_pool]])
    sketches = sketch(bench.fitter.frozen.tapped(images.features[rows]), images.widths)
    widths, labelled = sketch_widths(images.widths), torch.arange(len(seeds))
    picks = rows[choose(sketches, widths, SUGGESTED, labelled=labelled)]
    return torch.cat([seeds, picks]), rest[~in_pool]


def trials(benches: dict[str, Bench], name: str, draws: int) -> Iterator[tuple]:
    """The backbone, the kind of labels, the trial, and the rows of its classes' other objects."""
    images = next(iter(benches.values())).sets[name]
    for seed in range(draws):
        for shot in (2, 4, 10):
            rows, rest = draw(images, shot, seed, way=5)
            support = support_of(images, rows, "auto")
            for backbone, bench in benches.items():
                yield backbone, f"{shot} shots", bench.fit(name, rows, support), rest
        for backbone, bench in benches.items():
            rows, rest = suggested(bench, name, seed)
            yield (
                backbone,
                "Suggested",
                bench.fit(name, rows, support_of(images, rows, "auto")),
                rest,
            )


def rejections(benches: dict[str, Bench], names: Sequence[str], draws: int) -> str:
    found, guesses = defaultdict(list), defaultdict(list)
    for name in names:
        for backbone, labels, trial, rest in trials(benches, name, draws):
            sets, is_weak = benches[backbone].sets, trial.instant.rejection_is_weak
            foreign = np.array([trial.rejected(sets[n].features[::3]) for n in names if n != name])
            passes = 100 * np.mean(foreign < 50)
            row = [trial.rejected(trial.images.features[rest]), foreign.mean(), passes]
            row += [100 * is_weak, passes * (not is_weak)]
            for key in (labels, "All"):
                found[backbone, key].append(row)
                guesses[backbone, key].append((trial.confidences(rest), trial.hits(rest)))
    lines = [["Backbone", "Labels", "Known rejected", "Foreign rejected", "Most of a set accepted"]]
    lines[0] += ["Warned", "Accepted with no warning", "Calibration error"]
    for key in sorted(found, key=lambda key: (key[0], key[1] == "All")):
        bins = reliability(*(torch.cat(own).numpy() for own in zip(*guesses[key], strict=True)))
        means = (f"{mean:.1f}" for mean in np.mean(found[key], axis=0))
        lines.append([*key, *means, f"{calibration_error(bins):.3f}"])
    return markdown(lines, left=2)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["copies", "plain", "reject"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="where features are kept")
    parser.add_argument("--backbones", nargs="+", default=["dinov2-small"])
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--draws", type=int, default=12)
    parser.add_argument("--sets", nargs="+")
    options = parser.parse_args(arguments)

    usual = {"copies": WITH_COPIES, "plain": WITHOUT_COPIES, "reject": TUNING}[options.job]
    names, benches = options.sets or list(usual), {}
    for backbone in options.backbones:
        settings = FitSettings(backbone=backbone, image_size=options.image_size, device="cpu")
        fitter, short = Fitter(settings), Path(backbone).name
        sets = {n: load(n, options.data, fitter.frozen, options.out / short) for n in names}
        benches[short] = Bench(fitter, sets)
    if options.job == "reject":
        print(rejections(benches, names, options.draws))
    else:
        print(estimates(benches, {n: WITH_COPIES.get(n, (5, False)) for n in names}, options.draws))


if __name__ == "__main__":
    main()
