"""Time a WFRM and a SAM step against an ERM step, and how long training waits for its batches.

The three take turns on the same batches, in a rotating order. A ratio is the median over rounds.
"""

import argparse
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median, quantiles

from fsl_wfrm.dg.network.extractor import Extractor

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.

from benchmarks.speed import seconds
from fsl_wfrm import WFRM
from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.dg.configurations import Configuration
from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.domains.layouts import read_domains
from fsl_wfrm.dg.domains.loading import load
from fsl_wfrm.dg.network.backbones import choose_extractor
from fsl_wfrm.dg.network.objective import Objective
from fsl_wfrm.dg.recipes import RECIPES
from fsl_wfrm.dg.trainer import Trainer, Training, repeatable
from fsl_wfrm.runtime.devices import PRECISIONS, choose_device, choose_precision, device_name
from fsl_wfrm.runtime.progress import Meter, ignore_progress

WARM_UP = 2


def compare_steps(extractor: Extractor, trainings: dict[str, Training], rounds: int) -> None:
    trainers = {name: Trainer(extractor, training) for name, training in trainings.items()}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    order = list(trainers)
    for step in range(WARM_UP + rounds):
        batch, order = trainers["erm"].batches.draw(step), order[1:] + order[:1]
        for name in order:
            times[name].append(
                seconds(partial(trainers[name].step, step, *batch), extractor.device)
            )
    for name, own in times.items():
        ratios = [ours / erm for ours, erm in zip(own, times["erm"], strict=True)][WARM_UP:]
        low, middle, high = quantiles(ratios)
        print(
            f"{name}: {median(own[WARM_UP:]):.4f} s a step, {middle:.3f} times ERM's "
            f"(quartiles {low:.3f} and {high:.3f})"
        )


def measure_waiting(extractor: Extractor, training: Training) -> None:
    for augmentation in ("none", "standard"):
        schedule = replace(training.configuration.schedule, augmentation=augmentation)
        configuration = replace(training.configuration, schedule=schedule)
        trained = Trainer(extractor, replace(training, configuration=configuration)).run()
        share = trained.waited / trained.seconds
        print(f"augmentation {augmentation}: waits for data {share:.2%} of the time")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="Domains. All but the last are trained on.")
    parser.add_argument("--recipe", default="pacs", choices=RECIPES)
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args(arguments)
    recipe, device = RECIPES[options.recipe], choose_device(options.device)
    precision = choose_precision(options.precision, device)
    extractor = choose_extractor(recipe, options.backbone, None, None, options.image_size)
    extractor = replace(extractor, device=device, dtype=PRECISIONS[precision])
    print(
        extractor.backbone.name,
        f"{extractor.image_size} pixels",
        precision,
        device_name(device),
        sep=", ",
    )

    with ExitStack() as stack, repeatable(device):
        sources = []
        for domain in read_domains([options.data], stack)[:-1]:
            data = load(domain, extractor.image_size, Meter("", 0, ignore_progress), print)
            train, val, test = data.domain.official_parts(0)
            # Validation would hide the waiting, so it is cut to one image.
            sources.append(Split(data, train, val[:1], test))
        schedule = replace(recipe.schedule, steps=options.rounds, milestones=())
        configurations = {
            "erm": Configuration(ALGORITHMS["erm"], Objective(), schedule),
            "erm+wfrm": Configuration(ALGORITHMS["erm"], Objective(WFRM(recipe.rho)), schedule),
            "sam": Configuration(ALGORITHMS["sam"], Objective(), schedule),
        }
        trainings = {
            name: Training.of(configuration, sources, 0)
            for name, configuration in configurations.items()
        }
        compare_steps(extractor, trainings, options.rounds)
        measure_waiting(extractor, trainings["erm+wfrm"])


if __name__ == "__main__":
    main()
