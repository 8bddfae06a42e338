"""What the class names add to `instant`, beside two rivals, on the same draws. It resumes.

DATA is the folder of archives that docs/development.md describes. Features are kept under --out.
"""

import argparse
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.wording import Wording
from fsl_wfrm.images.decoding import squash
from fsl_wfrm.parts import GDA, InstantWithNames, TipAdapter, ZeroShot
from fsl_wfrm.report.tables import markdown
from fsl_wfrm.results.statistics import mean_and_ci95
from fsl_wfrm.runtime.atomic import replacing
from fsl_wfrm.runtime.devices import PRECISIONS

# The archive, the folder of the classes, and how many classes and images of each to draw.
TUNING = {
    "Textures": ("dtd", "dtd", 7, 20),
    "Birds": ("cu_birds", "cu_birds", 8, 20),
    "Sketches": ("pacs", "pacs/images/sketch", 7, 20),
    "Greek letters": ("omniglot", "omniglot/images_background/Greek", 8, 20),
}
REPORTING = {
    "Quick Draw": ("quickdraw", "quickdraw", 10, 30),
    "CIFAR-FS": ("cifar_fs_test", "cifar_fs_test", 10, 30),
    "Omniglot": ("omniglot", "omniglot/images_evaluation/Kannada", 10, 20),
    "Traffic signs": ("gtsrb", "gtsrb", 10, 30),
}
GDA_ALPHAS = [10.0**power for power in range(-4, 3)]
TIP_ALPHAS, TIP_BETAS = (0.1, 0.3, 1, 3, 10, 30, 100), (1, 2, 5, 10, 20, 50)


def load(name: str, data: Path, frozen: FrozenPass, cache: Path) -> dict[str, Tensor]:
    """The features of each class's images."""
    path = cache / f"{name}.pt"
    if path.exists():
        return torch.load(path)
    archive, folder, way, each = (TUNING | REPORTING)[name]
    random, found = np.random.default_rng(0), {}
    with zipfile.ZipFile(data / f"{archive}.zip") as zipped:
        classes: dict[str, list[str]] = {}
        for file in map(PurePosixPath, sorted(zipped.namelist())):
            if file.suffix and str(file.parent.parent) == folder:
                classes.setdefault(file.parent.name, []).append(str(file))
        for label in sorted(random.choice(list(classes), way, replace=False).tolist()):
            files = random.permutation(classes[label])[:each]
            images = (Image.open(io.BytesIO(zipped.read(file))).convert("RGB") for file in files)
            pixels = np.stack([squash(image, frozen.encoder.image_size) for image in images])
            found[label] = frozen.encode(torch.from_numpy(pixels))
    with replacing(path) as temporary:
        torch.save(found, temporary)
    return found


def narrowed(taps: Tensor, widths: Sequence[int]) -> tuple[Tensor, list[int]]:
    """Each inner tap, turned into the span of these images. No inner product changes."""
    feature, *inner = taps.split(list(widths), dim=1)
    parts = [feature, *(torch.linalg.qr(tap.T, mode="r").R.T for tap in inner)]
    return torch.cat(parts, dim=1), [part.shape[1] for part in parts]


def draw(labels: Tensor, shot: int, seed: int) -> list[Tensor]:
    """The rows of the support, of the rivals' validation images, and of the queries."""
    random, parts = np.random.default_rng([shot, seed]), []
    for label in labels.unique():
        rows = torch.from_numpy(random.permutation((labels == label).nonzero()[:, 0].numpy()))
        validation = min(shot, 4, (len(rows) - shot) // 2)
        parts.append(rows.tensor_split([shot, shot + validation]))
    return [torch.cat(own) for own in zip(*parts, strict=True)]


def measure(
    taps: Tensor, widths: Sequence[int], labels: Tensor, names: Tensor, rows: Sequence[Tensor]
) -> dict[str, float]:
    """One draw's figures, in percent."""
    (support, validation, queries), unit = rows, taps[:, : widths[0]]

    def accuracy(logits: Tensor, rows: Tensor = queries) -> float:
        return 100 * float((logits[rows].argmax(dim=1) == labels[rows]).double().mean())

    def logits(head) -> Tensor:
        return head.fit(unit[support], labels[support], names).logits(unit)

    def validated(candidates: Sequence[Tensor]) -> float:
        return accuracy(max(candidates, key=lambda own: accuracy(own, validation)))

    head = InstantWithNames()
    plain = head.fit(taps[support], widths, labels[support])
    named = head.with_names(plain, taps[support], names)
    kept = named if named.is_helped() else plain
    held_out, their_logits = kept.held_out()
    # Each rival's logits are linear in its alpha.
    zero_shot, gaussian = logits(ZeroShot()), logits(GDA(alpha=1))
    gdas = {alpha: zero_shot.lerp(gaussian, alpha) for alpha in GDA_ALPHAS}
    caches = [logits(TipAdapter(1, beta)) for beta in TIP_BETAS]
    return {
        "zero-shot": accuracy(zero_shot),
        "tip-adapter": accuracy(logits(TipAdapter())),
        "Validated tip-adapter": validated(
            [zero_shot.lerp(c, a) for c in caches for a in TIP_ALPHAS]
        ),
        "gda": accuracy(zero_shot.lerp(gaussian, GDA().alpha)),
        "Validated gda": validated(list(gdas.values())),
        "instant": accuracy(plain.readout().logits(taps)),
        "instant+names": accuracy(named.readout().logits(taps)),
        "auto": accuracy(kept.readout().logits(taps)),
        "Names kept": 100.0 * (kept is named),
        "Held out": 100
        * float((their_logits.argmax(1) == labels[support][held_out]).double().mean()),
        **{f"gda at {alpha:g}": accuracy(own) for alpha, own in gdas.items()},
    }


def tables(results: dict[tuple[str, int], list[dict[str, float]]], is_tuning: bool) -> list[str]:
    def table(columns: Sequence[str], with_gain: bool = False) -> str:
        lines = [["Set", "Shots", *columns] + ["Gain"] * with_gain]
        for (name, shot), draws in results.items():
            means = (np.mean([own[column] for own in draws]) for column in columns)
            lines.append([name, str(shot), *("" if np.isnan(m) else f"{m:.1f}" for m in means)])
            if with_gain:
                gain, half = mean_and_ci95([own["instant+names"] - own["instant"] for own in draws])
                lines[-1].append(f"{gain:+.1f} ± {half:.1f}")
        return markdown(lines, left=1)

    columns = list(next(iter(results.values()))[0])
    methods, auto, alphas = columns[:7], columns[7:10], columns[10:]
    return [table(methods, with_gain=True), table(auto)] + [table(alphas)] * is_tuning


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone", default="google/siglip-base-patch16-224")
    parser.add_argument("--precision", default="bf16", choices=PRECISIONS)
    parser.add_argument("--sets", nargs="+", default=list(REPORTING), choices=TUNING | REPORTING)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
    parser.add_argument("--draws", type=int, default=100)
    options = parser.parse_args(arguments)

    backbone, wording = load_backbone(options.backbone, None), Wording()
    encoder = make_encoder(backbone, backbone.default_size, dtype=PRECISIONS[options.precision])
    frozen = FrozenPass(encoder, with_taps=True)
    cache = options.out / f"{backbone.fingerprint()[:12]}-{options.precision}"
    cache.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in options.sets:
        classes = load(name, options.data, frozen, cache)
        names = wording.embed(encoder, wording.sentences(list(classes)))
        labels = torch.cat([torch.full((len(own),), n) for n, own in enumerate(classes.values())])
        taps, widths = narrowed(frozen.tapped(torch.cat(list(classes.values()))), frozen.widths)
        for shot in options.shots:
            draws = (draw(labels, shot, seed) for seed in range(options.draws))
            results[name, shot] = [measure(taps, widths, labels, names, rows) for rows in draws]
    print(*tables(results, is_tuning=set(options.sets) <= set(TUNING)), sep="\n\n")


if __name__ == "__main__":
    main()
