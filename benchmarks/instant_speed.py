"""What `instant` costs: for one episode beside other methods, or for one large support set.

The images are noise, since no method's time depends on what they show.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable, Sequence
from statistics import median

import torch

from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.fewshot.fitting.fitter import Fitter
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.report.tables import markdown

WAY, SHOT, QUERY = 5, 5, 15
Clock = Callable[[], float]


def noise(count: int, size: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), generator=generator, dtype=torch.uint8)


def episode(options: argparse.Namespace, clock: Clock) -> list[list[str]]:
    """Fitting and scoring, with nothing cached. The quick methods take turns."""
    size = options.image_size
    encoder = make_encoder(load_backbone(options.backbone, size), size)
    support, queries = noise(WAY * (SHOT + QUERY), size).tensor_split([WAY * SHOT])

    def seconds(name: str) -> float:
        start, method, labels = clock(), METHODS[name], torch.arange(WAY).repeat(SHOT)
        if method.adapter is None:
            frozen = FrozenPass(encoder, with_taps=name == "instant")
            fitted, features = frozen.fit(
                method, frozen.encode(support), labels, frozen.encode(queries)
            )
        else:
            fitted = fine_tune(encoder, method, support, labels)
            features = fitted.features(encoder, queries)
        fitted.logits(features)
        return clock() - start

    rounds = [{name: seconds(name) for name in ("protonet", "instant")} for _ in range(5)]
    times = {name: median(turn[name] for turn in rounds) for name in rounds[0]}
    times |= {name: seconds(name) for name in options.against}
    rows = [[f"`{n}`", f"{t:.3g}", f"{t / times['instant']:.2f}"] for n, t in times.items()]
    return [["Method", "Seconds", "Times `instant`'s"], *rows]


def large(options: argparse.Namespace, clock: Clock) -> list[list[str]]:
    """All that `fit` does between finding the files and saving, its groups and review included."""
    count, way, size = options.images, options.classes, options.image_size
    flags = {"backbone": options.backbone, "image_size": size, "max_memory": options.max_memory}
    fitter, marks = Fitter(FitSettings(**flags, device="cpu")), []
    images, labels = list(noise(count, size).numpy()), [row % way for row in range(count)]

    start = clock()
    support = fitter.read(images, labels)
    del images
    read, fitter.progress = clock(), lambda _: marks.append(clock())
    fitter.finish(fitter.start(support))
    whole, encoding = clock() - start, marks[-1] - read
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    times = f"{read - start:.1f}", f"{encoding:.1f}", f"{whole:.1f}", f"{whole / encoding:.2f}"
    return [
        ["Images", "Classes", "Seconds grouping", "Encoding", "In all", "Ratio", "Peak GB"],
        [f"{count:,}", str(way), *times, f"{peak / 1e9:.2f}"],
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    jobs = {"episode": episode, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--backbone", default="dinov2-small")
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--against", nargs="*", choices=METHODS, default=["wfrm"])
    parser.add_argument("--images", type=int, default=10_000)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--max-memory", default="4GB")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    options = parser.parse_args(arguments)
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(markdown(jobs[options.job](options, clock), left=1))


if __name__ == "__main__":
    main()
