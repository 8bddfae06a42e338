"""Whether heat maps point at evidence: the label's probability, with a fifth of the patches hidden.

The patches are those that the heat map ranks highest, or random ones. Scattered patches do less
harm than a solid area does, so the heat map of another image is a second, harder baseline.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsl_wfrm import FewShotClassifier
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.fewshot.evaluation.episodes import pixels_of
from fsl_wfrm.inspection.explain import heat_map
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.report.tables import figure, markdown
from fsl_wfrm.results.statistics import mean_and_ci95

HIDDEN = 0.2


def drops(predictor: Predictor, images: Tensor, generator: torch.Generator) -> Tensor:
    """[images, 3]: the points of probability lost to its heat map, chance, and another's map."""
    heats = torch.stack([heat_map(predictor, image) for image in images])
    noise = torch.rand(heats.shape, generator=generator)
    pixels = predictor.encoder.normalise(images)
    before, labels = predictor.outputs(pixels)["probabilities"].max(dim=1, keepdim=True)
    lost = []
    for ranking in (heats, noise, heats.roll(len(heats) // 2, 0)):
        ranks = ranking.flatten(1).argsort(descending=True, stable=True).argsort()
        shown = (ranks >= round(HIDDEN * ranks.shape[1])).view_as(ranking)[:, None].float()
        masked = pixels * F.interpolate(shown, pixels.shape[2:], mode="nearest-exact")
        lost.append(before - predictor.outputs(masked)["probabilities"].gather(1, labels))
    return 100 * torch.cat(lost, dim=1)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stores", nargs="+", type=Path)
    parser.add_argument("--backbones", nargs="+", default=["dinov2-small"])
    parser.add_argument("--method", default="instant")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--episodes", type=int, default=2)
    options = parser.parse_args(arguments)

    lines = [["Backbone", "Images", "Heat map", "Random", "Another image's map"]]
    generator, size = torch.Generator().manual_seed(0), options.image_size
    for backbone in options.backbones:
        lost = []
        for path in options.stores:
            with Store(path) as store:
                sampler = Sampler(store, way=5, shot=5, query=2)
                for episode in map(sampler.episode, range(options.episodes)):
                    model = FewShotClassifier(options.method, backbone=backbone, image_size=size)
                    model.fit(map(store.image, episode.support_images), episode.support_labels)
                    queries = pixels_of(store, episode.query_images, size)
                    lost.append(drops(model._predictor(), queries, generator))
        columns = np.concatenate(lost).T
        cells = [figure(*mean_and_ci95(column.tolist()), style=".1f") for column in columns]
        lines.append([f"`{Path(backbone).name}`", str(columns.shape[1]), *cells])
    print(markdown(lines, left=1))


if __name__ == "__main__":
    main()
