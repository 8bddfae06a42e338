"""Accuracy against labels, when the true classes stand in for a person. Features are kept in --out.

Each draw takes 10 classes of a set, and keeps a quarter of each one's objects for the test. The
rest are the pool. In a skewed pool, the classes shrink in even steps, and the last has an eighth.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
import numpy as np
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from benchmarks import support_sets
from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.labelling.choosing import choose, is_time_for_doubt
from fsl_wfrm.fewshot.labelling.learning import Guesses
from fsl_wfrm.fewshot.labelling.sketch import sketch, sketch_widths
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.images.folders import find_images
from fsl_wfrm.images.pixels import read_pixels
from fsl_wfrm.report.tables import markdown
from fsl_wfrm.results.statistics import mean_and_ci95
from fsl_wfrm.runtime.atomic import replacing

SCORES = Path(__file__).parent / "scores"
WAY, SKEW = 10, 8
CLASSES, IMAGES = 16, 60
"""The most that are encoded of a folder, and of a class."""
POOLS, BUDGETS = ("even", "skewed"), (10, 20, 30, 50)
OURS, RANDOM, PROBE = "Suggested", "At random", "At random, logistic regression"
TITLES = {
    "images_evaluation": "Omniglot",
    "quickdraw": "Quick Draw",
    "gtsrb": "GTSRB",
    "vgg_flower": "VGG Flowers",
}


def encoded(folder: Path, frozen: FrozenPass, out: Path) -> dict[str, Tensor]:
    """The features, labels and objects of some random images. Each innermost folder is a class."""
    path = out / f"{folder.name}-{CLASSES}-{IMAGES}.safetensors"
    if not path.exists():
        members: dict[Path, list] = {}
        for file in find_images(folder):
            members.setdefault(Path(file.name).parent, []).append(file)
        classes, random = list(members.values()), np.random.default_rng(0)
        features, labels, names = [], [], []
        for label in random.permutation(len(classes))[:CLASSES]:
            files = [classes[label][i] for i in random.permutation(len(classes[label]))[:IMAGES]]
            pixels = np.stack([own for _, own in read_pixels(files, frozen.encoder.image_size)])
            features.append(frozen.encode(torch.from_numpy(pixels)))
            labels += [int(label)] * len(files)
            names += [file.name for file in files]
        # In GTSRB, the frames of one sign have one number before the underscore.
        objects = [name.rpartition("_")[0] if name.endswith(".ppm") else name for name in names]
        tensors = {"features": torch.cat(features), "labels": torch.tensor(labels)}
        tensors["objects"] = torch.from_numpy(np.unique(objects, return_inverse=True)[1])
        with replacing(path) as temporary:
            save_file(tensors, temporary)
    return load_file(path)


def split(labels: Tensor, objects: Tensor, is_skewed: bool, seed: int) -> tuple[Tensor, Tensor]:
    """The pool's rows in a random order, and the test's. No object is in both."""
    random, pool, test = np.random.default_rng([seed, is_skewed]), [], []
    classes = random.permutation(labels.unique())[:WAY]
    for place, label in enumerate(classes):
        rows = random.permutation((labels == label).nonzero()[:, 0])
        own = objects.numpy()[rows]
        distinct = random.permutation(np.unique(own))
        is_test = np.isin(own, distinct[: max(1, len(distinct) // 4)])
        share = SKEW ** (-place / (len(classes) - 1)) if is_skewed else 1
        test += rows[is_test].tolist()
        pool += rows[~is_test][: max(2, round(share * (~is_test).sum()))].tolist()
    return torch.tensor(random.permutation(pool)), torch.tensor(test)


def suggested(sketches: Tensor, widths: Sequence[int], truth: Tensor, count: int) -> list[int]:
    """As the page asks: one image at a time."""
    order = choose(sketches, widths, count)  # Until doubt sets in, labels change nothing.
    has_doubted = False
    for done in range(1, count):
        labels, logits = {row: str(int(truth[row])) for row in order[:done]}, None
        if is_time_for_doubt(done, len(set(labels.values()))):
            logits, has_doubted = Guesses.fit(sketches, widths, labels).logits, True
        if has_doubted:
            known = torch.tensor(order[:done])
            order[done:] = choose(sketches, widths, 1, labelled=known, logits=logits)
    return order


def max_herding(unit: Tensor, count: int) -> list[int]:
    """As published: exp(−‖a − b‖²) on the backbone's unit features."""
    kernel, covered, order = (-torch.cdist(unit, unit).square()).exp(), torch.zeros(len(unit)), []
    for _ in range(count):
        order.append(int((kernel - covered).clamp(min=0).sum(dim=1).argmax()))
        covered = covered.maximum(kernel[order[-1]])
    return order


def k_means(unit: Tensor, count: int) -> list[int]:
    """The image nearest each centre. Unlike the others, it is told the budget beforehand."""
    distances = KMeans(count, n_init=1, random_state=0).fit_transform(unit.numpy())
    return distances.argmin(axis=0).tolist()


def measure(
    frozen: FrozenPass, draws: int, features: Tensor, labels: Tensor, objects: Tensor
) -> dict[str, dict[str, list]]:
    """[draws, budgets] accuracies, for each kind of pool and each way to choose."""
    taps, embeddings, widths = frozen.tapped(features), frozen.embeddings(features), frozen.widths
    sketches = sketch(taps, widths)

    def instant(rows: Tensor, test: Tensor) -> float:
        classes, truth = labels[rows].unique(return_inverse=True)
        logits = Instant().fit(taps[rows], widths, truth).readout().logits(taps[test])
        return 100 * float((classes[logits.argmax(dim=1)] == labels[test]).float().mean())

    def probe(rows: Tensor, test: Tensor) -> float:
        model = LogisticRegression(max_iter=1000).fit(embeddings[rows], labels[rows])
        return 100 * model.score(embeddings[test], labels[test])

    scores: dict[str, dict[str, list]] = {kind: {} for kind in POOLS}
    for kind in POOLS:
        for seed in range(draws):
            pool, test = split(labels, objects, kind == "skewed", seed)
            unit, most = taps[pool, : widths[0]], max(BUDGETS)
            ours = pool[suggested(sketches[pool], sketch_widths(widths), labels[pool], most)]
            herd = pool[max_herding(unit, most)]
            for method, row in {
                PROBE: [probe(pool[:count], test) for count in BUDGETS],
                RANDOM: [instant(pool[:count], test) for count in BUDGETS],
                "k-means": [instant(pool[k_means(unit, count)], test) for count in BUDGETS],
                "MaxHerding": [instant(herd[:count], test) for count in BUDGETS],
                OURS: [instant(ours[:count], test) for count in BUDGETS],
            }.items():
                scores[kind].setdefault(method, []).append([round(value, 1) for value in row])
    return scores


def over_sets(scores: dict, kind: str, method: str) -> np.ndarray:
    """[draws, budgets]: each draw's mean over the sets."""
    return np.mean([own[kind][method] for own in scores.values()], axis=0)


def accuracies(scores: dict) -> str:
    heads = [
        f"{kind.capitalize()}: {n}" if n == BUDGETS[0] else str(n)
        for kind in POOLS
        for n in BUDGETS
    ]
    lines = [["Labels", *heads]]
    for method in (PROBE, RANDOM, "k-means", "MaxHerding", OURS):
        means = np.concatenate([over_sets(scores, kind, method).mean(axis=0) for kind in POOLS])
        lines.append([method, *(f"{mean:.1f}" for mean in means)])
    return markdown(lines, left=1)


def gains(scores: dict) -> str:
    """Of 20 suggested labels, with Student's 95% interval over the draws."""
    rivals = {"20 at random": (RANDOM, 20), "50, logistic": (PROBE, 50)}
    lines = [["Set", *(f"{kind.capitalize()}: {rival}" for kind in POOLS for rival in rivals)]]
    for title, sets in [*((name, {name: own}) for name, own in scores.items()), ("Mean", scores)]:
        lines.append([TITLES.get(title, title)])
        for kind in POOLS:
            ours = over_sets(sets, kind, OURS)[:, BUDGETS.index(20)]
            for method, count in rivals.values():
                theirs = over_sets(sets, kind, method)[:, BUDGETS.index(count)]
                mean, half_width = mean_and_ci95((ours - theirs).tolist())
                lines[-1].append(f"{mean:+.1f} ± {half_width or 0:.1f}".replace("-", "−"))
    return markdown(lines, left=1)


def draw(scores: dict) -> Figure:
    figure = Figure(figsize=(7.2, 3.4), layout="constrained")
    styles = {OURS: ("o-", "#4458dc"), RANDOM: ("s--", "#d97a1c"), PROBE: ("^:", "#6b7280")}
    for kind, axes in zip(POOLS, figure.subplots(1, 2, sharey=True), strict=True):
        for method, (style, colour) in styles.items():
            means = over_sets(scores, kind, method).mean(axis=0)
            name = method if kind == POOLS[0] else None
            axes.plot(BUDGETS, means, style, color=colour, label=name, markersize=5)
        axes.set(title=f"{kind.capitalize()} pool", xlabel="Labels", xticks=BUDGETS)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("Accuracy (%)")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="With none, use the kept scores.")
    parser.add_argument("--tuning", type=Path, metavar="DATA", help="As for support_sets.py.")
    parser.add_argument("--out", type=Path, default=Path("runs/label"))
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--draws", type=int, default=20)
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)

    scores = {}
    if options.folders or options.tuning:
        size = options.image_size
        backbone = load_backbone(options.backbone, size)
        frozen = FrozenPass(make_encoder(backbone, size, "cpu"), with_taps=True)
        kept = options.out / f"{backbone.fingerprint()[:12]}-{size}"
        for folder in options.folders:
            scores[folder.name] = measure(frozen, options.draws, **encoded(folder, frozen, kept))
        for name in support_sets.WITHOUT_COPIES if options.tuning else ():
            own = support_sets.load(name, options.tuning, frozen, kept)
            scores[name] = measure(frozen, options.draws, own.features, own.labels, own.groups)
        (options.out / "label.json").write_text(json.dumps(scores) + "\n")
    else:
        scores = json.loads((SCORES / "label.json").read_text())
    print(accuracies(scores), gains(scores), sep="\n\n")
    with mpl.rc_context({"svg.hashsalt": "fsl-wfrm", "svg.fonttype": "none"}):
        draw(scores).savefig(options.out / "label.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
