"""The accuracy tables of docs/results.md: methods on the same episodes. It resumes.

DATA holds the four reporting sets as archives or folders, or OUT already holds them as stores.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

from fsl_wfrm import InputError, evaluate
from fsl_wfrm.cli.terminal import show_messages, show_progress
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.parts import DETA, choose_method
from fsl_wfrm.report.fewshot import datasets_of
from fsl_wfrm.report.overall import OVERALL, overall_rows
from fsl_wfrm.report.tables import figure, markdown
from fsl_wfrm.results import Run, load_run

# Each source's name in Meta-Dataset, by which the paper chooses its rate.
SETS = {
    "omniglot": "omniglot",
    "quickdraw": "quickdraw",
    "gtsrb": "traffic_sign",
    "vgg_flower": "vgg_flower",
}
# A sign step of 0.51 = 10/√384 is as long as WFRM's on a ViT-S.
METHODS = "protonet,instant,ett,wfrm,fgsm-f@rho=0.51,wfrm-plus,wfrm-plus@alpha=0,dipa"
CONTROLS = {"deta-unweighted": replace(choose_method("deta"), head=DETA(weighted=False))}


def store_of(source: str, data: Path, out: Path) -> Path:
    store = out / f"{SETS[source]}.h5"
    if store.exists():
        return store
    found = [path for path in (data / f"{source}.zip", data / source) if path.exists()]
    if not found:
        sys.exit(f"{data} has no {source}.zip, and no folder {source}.")
    return convert(found[0], store, name=SETS[source], split="test")


def seconds(timing: Run) -> dict[str, float]:
    return {
        method: median(score.seconds for score in timing.scores if score.method == method)
        for method in timing.manifest.methods
    }


def totals(run: Run, baseline: str | None) -> list[dict]:
    """Each method's mean over the sets, from the least accurate up."""
    rows = overall_rows(run, datasets_of(run, OVERALL), baseline) or run.summary(baseline)
    return sorted(rows, key=lambda row: row["accuracy"])


def table(run: Run, baseline: str, timing: Run | None = None, by_set: bool = True) -> str:
    """A row for each method."""
    paired = baseline if baseline in run.manifest.methods else None
    cells = {(row["dataset"], row["method"]): row for row in run.summary()}
    datasets = sorted(run.manifest.datasets) if by_set else []
    times = {} if timing is None else seconds(timing)
    lines = [["Method", *datasets, "Mean", f"Over `{baseline}`", *["Seconds"] * bool(times)]]
    for total in totals(run, paired):
        method = total["method"]
        own = [*(cells.get((name, method), {}) for name in datasets), total]
        gain = (
            "" if method == baseline else figure(total.get("gain"), total.get("gain_ci95"), "+.1f")
        )
        accuracies = (figure(row.get("accuracy"), row.get("ci95"), ".1f") for row in own)
        time = f"{times[method]:.1f}" if method in times else ""
        lines.append([f"`{method}`", *accuracies, gain, *[time] * bool(times)])
    return markdown(lines, left=1)


def measure(options: argparse.Namespace, names: list[str], folder: Path | None) -> Run:
    fixed = {"way": 5, "shot": options.shot, "query": 15, "image_size": options.image_size}
    with show_messages(), show_progress() as progress:
        return evaluate(
            [store_of(source, options.data, options.out) for source in options.sets],
            {name: CONTROLS.get(name, name) for name in names},
            options.episodes,
            folder,
            lr="paper",
            label_noise=options.label_noise,
            shard=options.shard,
            backbone=options.backbone,
            precision=options.precision,
            progress=progress,
            **({} if options.standard else fixed),
        )


def time_each(options: argparse.Namespace, names: list[str]) -> Run:
    """One by one, since frozen methods that run together share their encoding."""
    measure(options, ["protonet"], None)  # The first pass of a process is slower.
    for name in names:
        measure(options, [name], options.out / "timing")
    return load_run(options.out / "timing")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--method", default=METHODS)
    parser.add_argument("--baseline", default="wfrm")
    parser.add_argument("--episodes", type=int, default=6)
    parser.add_argument("--shot", type=int, default=5)
    parser.add_argument("--image-size", type=int, default=112)
    parser.add_argument("--label-noise", type=float, default=0.0)
    parser.add_argument("--standard", action="store_true", help="Meta-Dataset's sampler, at 224")
    parser.add_argument("--backbone", default="dino-vits16")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--shard")
    parser.add_argument("--time", action="store_true", help="time the methods, in OUT/timing")
    options = parser.parse_args(arguments)
    names = options.method.split(",")
    folder = options.out / ("standard" if options.standard else f"{options.shot}-shot")
    try:
        run = time_each(options, names) if options.time else measure(options, names, folder)
        print(table(run, options.baseline, run if options.time else None))
    except InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
