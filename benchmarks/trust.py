"""Calibration, rejection and `suggest`, on the features that benchmarks/instant.py keeps.

Its 15-shot episodes have 20 images a class. The first few are the support set here, and the last 10
are queries. For `suggest`, 2 are the support set, 10 the unlabelled pool, and 8 the queries.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.instant import encoded
from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.fewshot.fitting.folds import cross_validate, deal_folds
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.instant import Instant, Solution
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.inspection.suggest import most_useful
from fsl_wfrm.model.calibration import Calibration, HeldOut, class_directions, left_out_nearness
from fsl_wfrm.model.scorecard import calibration_error, reliability
from fsl_wfrm.report.tables import figure, markdown
from fsl_wfrm.results.statistics import mean_and_ci95

WAY, SHOTS, FOREIGN, REJECT, SUGGESTED = 5, (5, 10), 50, 0.05, 10
INSTANT, PROTONET = METHODS["instant"], METHODS["protonet"]


def read_set(path: Path, frozen: FrozenPass, folder: Path, count: int):
    """Each image's features, and each episode's [WAY, 20] images by their classes' names."""
    with Store(path) as store:
        samplers = [Sampler(store, shot=shot, way=WAY, query=5) for shot in (1, 5, 15)]
        drawn = [sampler.episode(index) for sampler in samplers for index in range(count)]
        images = sorted({i for e in drawn for i in e.support_images + e.query_images})
        features = encoded(store, images, frozen, folder / path.stem)
    episodes = []
    for episode in drawn[-count:]:
        parts = [np.reshape(p, (WAY, -1)) for p in (episode.support_images, episode.query_images)]
        episodes.append(dict(zip(episode.classes, np.hstack(parts).tolist(), strict=True)))
    return features, episodes


def labelled(rows: Tensor) -> tuple[Tensor, Tensor]:
    """From [WAY, images, D]."""
    return rows.flatten(0, 1), torch.arange(WAY).repeat_interleave(rows.shape[1])


def fit_instant(frozen: FrozenPass, support: Tensor, labels: Tensor):
    """The function from features to logits, and its calibration."""
    solution = Solution(Instant(), frozen.read_by(INSTANT, support), frozen.widths, labels)
    readout, own = solution.readout(), frozen.read_by(PROTONET, support)
    near = left_out_nearness(own, labels, torch.arange(len(labels)))
    held_out = HeldOut(solution.leave_one_out()[1], near, labels)
    calibration = Calibration.fit(held_out, class_directions(own, labels, WAY))
    return lambda rows: readout.logits(frozen.read_by(INSTANT, rows)), calibration


def fit_protonet(frozen: FrozenPass, support: Tensor, labels: Tensor):
    own = frozen.read_by(PROTONET, support)
    held_out = cross_validate(
        deal_folds(labels, torch.arange(len(labels))),
        labels,
        lambda seen, y: (frozen.fit(PROTONET, support[seen], y).logits(own), own),
    )
    fitted = frozen.fit(PROTONET, support, labels)
    calibration = Calibration.fit(held_out, class_directions(own, labels, WAY))
    return lambda rows: fitted.logits(frozen.read_by(PROTONET, rows)), calibration


def guesses(frozen: FrozenPass, rows: Tensor, shot: int) -> dict[str, Tensor]:
    """Each model's [2, queries] confidences and hits."""
    (queries, truth), found = labelled(rows[:, 10:]), {}
    for name, fit in (("protonet", fit_protonet), ("instant", fit_instant)):
        logits, calibration = fit(frozen, *labelled(rows[:, :shot]))
        for kind, temperature in (("plain", 1), ("calibrated", calibration.temperature)):
            confidence, guess = (logits(queries) / temperature).softmax(dim=1).max(dim=1)
            found[name, kind] = torch.stack([confidence, (guess == truth).float()])
    return found


def rejections(frozen: FrozenPass, rows: Tensor, shot: int, foreign: list[Tensor]) -> list[float]:
    """The share kept. For each foreign kind: that rejected, the AUROC, and the probability's."""
    logits, calibration = fit_instant(frozen, *labelled(rows[:, :shot]))

    def signs(images: Tensor) -> Tensor:
        scores, own = logits(images), frozen.read_by(PROTONET, images)
        largest = (scores / calibration.temperature).softmax(dim=1).amax(dim=1)
        return torch.stack([calibration.familiarity(scores, own), largest])

    known = signs(rows[:, 10:].flatten(0, 1))
    row = [(known[0] >= REJECT).float().mean()]
    for strange in map(signs, foreign):
        is_known = [1] * known.shape[1] + [0] * strange.shape[1]
        row += [(strange[0] < REJECT).float().mean()]
        row += [roc_auc_score(is_known, both) for both in torch.cat([known, strange], dim=1)]
    return [100 * float(share) for share in row]


def suggestions(frozen: FrozenPass, rows: Tensor, random: np.random.Generator) -> list[float]:
    """The accuracy after labelling at random, and after labelling what is suggested."""
    (support, labels), (pool, answers) = labelled(rows[:, :2]), labelled(rows[:, 2:12])
    logits, calibration = fit_instant(frozen, support, labels)
    probabilities = (logits(pool) / calibration.temperature).softmax(dim=1)
    suggested = most_useful(probabilities, frozen.read_by(PROTONET, pool), SUGGESTED)
    (queries, truth), accuracies = labelled(rows[:, 12:]), []
    for picks in (random.choice(len(pool), SUGGESTED, replace=False), suggested):
        more = torch.cat([support, pool[picks]]), torch.cat([labels, answers[picks]])
        guess = frozen.fit(INSTANT, *more).logits(frozen.read_by(INSTANT, queries)).argmax(dim=1)
        accuracies.append(100 * float((guess == truth).float().mean()))
    return accuracies


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+", type=Path, help="two or more")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--episodes", type=int, default=200, help="as given to instant.py")
    parser.add_argument("--scored", type=int, default=100, help="how many of them to use here")
    options = parser.parse_args(arguments)

    backbone = load_backbone(options.backbone, options.image_size)
    frozen = FrozenPass(make_encoder(backbone, options.image_size), with_taps=True)
    folder, random = options.out / backbone.fingerprint()[:12], np.random.default_rng(0)
    sets = {path.stem: read_set(path, frozen, folder, options.episodes) for path in options.stores}
    pooled, rejected, gains = defaultdict(list), defaultdict(list), defaultdict(list)

    def draw(rows: list[Tensor]) -> Tensor:
        return torch.stack([rows[index] for index in random.integers(len(rows), size=FOREIGN)])

    for name, (features, episodes) in sets.items():
        others = [row for key, (own, _) in sets.items() if key != name for row in own.values()]
        members = {label: images for episode in episodes for label, images in episode.items()}
        for episode in episodes[: options.scored]:
            rows = torch.stack([features[i] for own in episode.values() for i in own])
            rows = rows.unflatten(0, (WAY, -1))
            unseen = [features[i] for c, own in members.items() if c not in episode for i in own]
            foreign = [draw(unseen), draw(others)]
            for shot in SHOTS:
                pooled[name, shot].append(guesses(frozen, rows, shot))
                rejected[name, shot].append(rejections(frozen, rows, shot, foreign))
            gains[name].append(suggestions(frozen, rows, random))

    lines = [["Set", "Shots", "`protonet`", "With `--calibrate`", "`instant`"]]
    for (name, shot), own in pooled.items():
        models = ("protonet", "plain"), ("protonet", "calibrated"), ("instant", "calibrated")
        bins = (reliability(*torch.cat([e[model] for e in own], dim=1).numpy()) for model in models)
        lines.append([name, str(shot), *(f"{calibration_error(b):.3f}" for b in bins)])
    print(markdown(lines, left=1), end="\n\n")

    kinds = ("Unseen classes", "Other sets")
    lines = [["Set", "Shots", "Kept", *(t for k in kinds for t in (k, "AUROC", "By probability"))]]
    rejected |= {("Mean", shot): [np.mean(rejected[n, shot], 0) for n in sets] for shot in SHOTS}
    for (name, shot), own in rejected.items():
        lines.append([name, str(shot), *(f"{mean:.1f}" for mean in np.mean(own, axis=0))])
    print(markdown(lines, left=1), end="\n\n")

    lines = [["Set", "At random", "As suggested", "Gain"]]
    for name, own in (gains | {"Mean": np.mean(list(gains.values()), axis=0)}).items():
        gain = figure(*mean_and_ci95(np.diff(own)[:, 0].tolist()), style="+.2f")
        lines.append([name, *(f"{mean:.1f}" for mean in np.mean(own, axis=0)), gain])
    print(markdown(lines, left=1))


if __name__ == "__main__":
    main()
