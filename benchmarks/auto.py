"""Does `fit --method auto`, with time to spare, do any harm, and what does it gain? It resumes."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.support_sets import ImageSet, draw, load
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.report.tables import markdown
from fsl_wfrm.runtime.atomic import replacing

SETS = ("boards", "omniglot", "sketch", "cartoon", "dtd", "cu_birds")
QUERIES = 100


def trial(fitter: Fitter, images: ImageSet, objects: int, seed: int) -> dict:
    rows, rest = draw(images, objects, seed, way=5)
    rest = rest[torch.linspace(0, len(rest) - 1, min(QUERIES, len(rest))).long()]
    support = fitter.read(list(images.pixels[rows].numpy()), images.labels[rows].tolist())
    start = fitter.start(support, images.features[rows[list(support.positions)]])
    model, reason = fitter.finish(start)

    def accuracy(logits: torch.Tensor) -> float:
        guesses = torch.tensor(support.classes)[logits.argmax(dim=1)]
        return 100 * float((guesses == images.labels[rest]).float().mean())

    frozen = kept = start.instant.fitted.logits(fitter.frozen.tapped(images.features[rest]))
    if model.training["method"] != "instant":
        kept = Predictor(model).outputs(images.pixels[rest])["logits"]
    found = {"instant": accuracy(frozen), "auto": accuracy(kept), "reason": reason}
    return found | {"method": model.training["method"]}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="where features are kept")
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--shot", type=int, default=5, help="the boards have 12")
    parser.add_argument("--sets", nargs="+", default=SETS)
    options = parser.parse_args(arguments)

    pretrained = {"backbone": options.backbone, "image_size": options.image_size}
    fitter = Fitter(FitSettings(**pretrained, time_limit=1e6))
    folder = options.out / Path(options.backbone).name
    lines = [["Set", "`instant`", "`auto`", "Fine-tuning tried", "Kept"]]
    for name in options.sets:
        images, found = load(name, options.data, fitter.frozen, folder), []
        objects = 12 if name == "boards" else options.shot
        for seed in range(options.draws):
            path = folder / f"auto-{name}-{objects}-{seed}.json"
            if not path.exists():
                with replacing(path) as temporary:
                    temporary.write_text(json.dumps(trial(fitter, images, objects, seed)))
            found.append(json.loads(path.read_text()))
        means = [f"{fmean(own[key] for own in found):.1f}" for key in ("instant", "auto")]
        tried = sum(" scored " in own["reason"] for own in found)
        kept = sum(own["method"] != "instant" for own in found)
        lines.append([name, *means, *(f"{count} of {len(found)}" for count in (tried, kept))])
    print(markdown(lines, left=1))


if __name__ == "__main__":
    main()
