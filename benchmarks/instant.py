"""The accuracy of `instant` against `protonet`, on the same episodes. It resumes.

Each store's images are encoded once for all shots, and their features are kept under --out.
"""

import argparse
import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.episodes import Episode, Sampler, Store
from fsl_wfrm.fewshot.evaluation.episodes import pixels_of
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.report.tables import markdown
from fsl_wfrm.results.statistics import mean_and_ci95
from fsl_wfrm.runtime.atomic import replacing

PAIR = ("protonet", "instant")
PIECE = 256


def encoded(store: Store, images: list[int], frozen: FrozenPass, folder: Path) -> dict[int, Tensor]:
    """Each image's features. A piece's file is named after its pixels, so none is ever stale."""
    folder.mkdir(parents=True, exist_ok=True)
    found: dict[int, Tensor] = {}
    for start in range(0, len(images), PIECE):
        piece = images[start : start + PIECE]
        pixels = pixels_of(store, piece, frozen.encoder.image_size)
        digest = hashlib.sha256(repr(frozen.taps).encode() + pixels.numpy().tobytes()).hexdigest()
        path = folder / f"{digest[:20]}.safetensors"
        if not path.exists():
            with replacing(path) as temporary:
                save_file({"features": frozen.encode(pixels)}, temporary)
        found |= zip(piece, load_file(path)["features"], strict=True)
    return found


def accuracies(episode: Episode, features: dict[int, Tensor], frozen: FrozenPass) -> list[float]:
    support, queries = (
        torch.stack([features[image] for image in images])
        for images in (episode.support_images, episode.query_images)
    )
    scores = []
    for method in map(METHODS.get, PAIR):
        fitted = frozen.fit(method, support, torch.tensor(episode.support_labels))
        guesses = fitted.logits(frozen.read_by(fitted, queries)).argmax(dim=1).numpy()
        scores.append(100 * float(np.mean(guesses == episode.query_labels)))
    return scores


def row(name: str, scores: dict[int, np.ndarray]) -> list[str]:
    """From [episodes, 2] accuracies at each number of shots."""
    cells = [name]
    for pairs in scores.values():
        gain, half_width = mean_and_ci95((pairs[:, 1] - pairs[:, 0]).tolist())
        cells += [*(f"{mean:.1f}" for mean in pairs.mean(axis=0))]
        cells += [f"{gain:+.1f}" + (f" ± {half_width:.1f}" if half_width is not None else "")]
    return cells


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--split", default="test")
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--way", type=int, default=5)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5, 15])
    parser.add_argument("--query", type=int, default=5, help="Omniglot has 5 beside 15 shots")
    parser.add_argument("--encode-only", action="store_true")
    options = parser.parse_args(arguments)

    backbone = load_backbone(options.backbone, options.image_size)
    frozen = FrozenPass(make_encoder(backbone, options.image_size), with_taps=True)
    folder = options.out / backbone.fingerprint()[:12]
    sampling = {"split": options.split, "way": options.way, "query": options.query}
    results = {}
    for path in options.stores:
        with Store(path) as store:
            samplers = {shot: Sampler(store, shot=shot, **sampling) for shot in options.shots}
            episodes = {
                shot: [sampler.episode(index) for index in range(options.episodes)]
                for shot, sampler in samplers.items()
            }
            every = [episode for own in episodes.values() for episode in own]
            images = sorted({i for e in every for i in e.support_images + e.query_images})
            features = encoded(store, images, frozen, folder / path.stem)
        if not options.encode_only:
            results[store.name] = {
                shot: np.array([accuracies(episode, features, frozen) for episode in own])
                for shot, own in episodes.items()
            }
    if results:
        # Episodes of one index are independent between sets, so their means give an interval.
        mean = {s: np.mean([own[s] for own in results.values()], axis=0) for s in options.shots}
        titles = [[f"{shot}-shot `{PAIR[0]}`", f"`{PAIR[1]}`", "Gain"] for shot in options.shots]
        lines = [row(name, scores) for name, scores in (results | {"Mean": mean}).items()]
        print(markdown([["Set", *(title for own in titles for title in own)], *lines], left=1))


if __name__ == "__main__":
    main()
