"""The gain of `wfrm-plus` over `instant`, on the same draws from the tuning sets. It resumes.

Tuned features are kept under --out, so another blend can be scored without tuning again.
"""

import argparse
import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from benchmarks.support_sets import TUNING, ImageSet, draw, load
from fsl_wfrm.backbones import Encoder, load_backbone, make_encoder
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.instant import distinct_rows
from fsl_wfrm.parts import Instant, Method, choose_method
from fsl_wfrm.report.tables import figure, markdown
from fsl_wfrm.results.statistics import mean_and_ci95
from fsl_wfrm.runtime.atomic import replacing
from fsl_wfrm.runtime.devices import PRECISIONS, choose_precision

QUERIES = 100


def episode(images: ImageSet, way: int, shot: int, seed: int) -> tuple[Tensor, Tensor]:
    """Support rows with one image of each object in a class, and query rows of other objects."""
    support, queries = draw(images, shot, seed, way)
    order = torch.randperm(len(queries), generator=torch.Generator().manual_seed(seed))
    firsts = distinct_rows(images.labels[support], images.groups[support])
    return support[firsts], queries[order[:QUERIES]]


def tuned_features(
    encoder: Encoder, method: Method, pixels: Tensor, labels: Tensor, seed: int, folder: Path
) -> Tensor:
    """Of all the images, after tuning on those that have labels. No kept file is ever stale."""
    method = replace(method, blend=None)
    settings = json.dumps([method.describe(), str(encoder.dtype), labels.tolist(), seed])
    digest = hashlib.sha256(settings.encode() + pixels.numpy().tobytes()).hexdigest()
    path = folder / f"plus-{digest[:20]}.safetensors"
    if not path.exists():
        fitted = fine_tune(encoder, method, pixels[: len(labels)], labels, seed=seed)
        with replacing(path) as temporary:
            save_file({"features": F.normalize(fitted.features(encoder, pixels))}, temporary)
    return load_file(path)["features"]


def gain(method: Method, tuned: Tensor, taps: Tensor, images: ImageSet, rows: Tensor, count: int):
    """In points. The first `count` of the `rows` are the support."""
    labels, groups = images.labels[rows].unique(return_inverse=True)[1], images.groups[rows]
    joined, told = torch.cat([tuned, taps], dim=1), (images.widths, labels[:count], groups[:count])
    ours = method.blend.readout(joined[:count], *told).logits(joined[count:])
    instants = Instant().fit(taps[:count], *told).readout().logits(taps[count:])
    ours, instants = (logits.argmax(dim=1) == labels[count:] for logits in (ours, instants))
    return 100 * float(ours.double().mean() - instants.double().mean())


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="where features are kept")
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--method", default="wfrm-plus", help="as in wfrm-plus@blend.caution=0")
    parser.add_argument("--sets", nargs="+", default=TUNING)
    parser.add_argument("--way", type=int, default=5)
    parser.add_argument("--shot", type=int, default=5)
    parser.add_argument("--draws", type=int, default=2)
    options = parser.parse_args(arguments)

    method, size = choose_method(options.method), options.image_size
    backbone = load_backbone(options.backbone, size)
    frozen = FrozenPass(make_encoder(backbone, size), with_taps=True)
    dtype = PRECISIONS[choose_precision(options.precision, frozen.encoder.device)]
    encoder = make_encoder(backbone, size, dtype=dtype)
    folder = options.out / Path(options.backbone).name
    lines, every = [["Set", "Over `instant`"]], []
    for name in options.sets:
        images, gains = load(name, options.data, frozen, folder), []
        for seed in range(options.draws):
            support, queries = episode(images, options.way, options.shot, seed)
            rows = torch.cat([support, queries])
            labels = images.labels[support].unique(return_inverse=True)[1]
            tuned = tuned_features(encoder, method, images.pixels[rows], labels, seed, folder)
            taps = frozen.tapped(images.features[rows])
            gains.append(gain(method, tuned, taps, images, rows, len(support)))
        lines.append([name, f"{sum(gains) / len(gains):+.1f}"])
        every += gains
    print(markdown([*lines, ["Mean", figure(*mean_and_ci95(every), "+.1f")]], left=1))


if __name__ == "__main__":
    main()
