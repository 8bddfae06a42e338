"""Published Meta-Dataset figures, and how a run differs from the setting behind them."""

from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.run import Row, Run

DATASETS = (
    "ilsvrc_2012",
    "omniglot",
    "aircraft",
    "cu_birds",
    "dtd",
    "quickdraw",
    "fungi",
    "vgg_flower",
    "traffic_sign",
    "mscoco",
)
EPISODES = 600


def _figures(text: str) -> dict[str, tuple[float, float]]:
    pairs = (cell.split("±") for cell in text.split())
    return {name: (float(m), float(h)) for name, (m, h) in zip(DATASETS, pairs, strict=True)}


PUBLISHED = {
    "Lei et al., 2023": {
        "ProtoNet ResNet-34": _figures(
            "53.70±1.07 68.50±1.27 58.00±0.96 74.10±0.92 68.80±0.77 "
            "53.30±1.06 40.70±1.15 87.00±0.73 58.10±1.05 41.70±1.08"
        ),
        "eTT": _figures(
            "67.37±0.97 78.11±1.22 79.94±1.06 85.93±0.91 87.62±0.57 "
            "71.34±0.87 61.80±1.06 96.57±0.46 85.09±0.90 62.33±0.99"
        ),
        "FGSM-F": _figures(
            "71.26±0.99 80.00±1.11 82.88±0.98 87.17±0.90 88.36±0.62 "
            "75.04±0.83 64.56±0.98 96.84±0.40 84.58±0.97 64.82±0.93"
        ),
        "WFRM": _figures(
            "73.68±0.94 81.77±1.05 83.27±0.93 88.23±0.84 89.04±0.57 "
            "76.51±0.68 65.11±1.05 96.55±0.41 86.64±0.93 65.41±0.90"
        ),
    },
    "Meta-Dataset's leaderboard, May 2024": {
        "DIPA": _figures(
            "71.40±0.90 84.30±1.20 86.70±1.00 88.20±0.90 87.10±0.60 "
            "74.60±0.80 61.40±1.20 97.40±0.40 88.90±1.00 65.20±1.00"
        ),
        "TSA ResNet-34": _figures(
            "63.73±0.99 82.58±1.11 80.13±1.01 83.39±0.80 79.61±0.68 "
            "71.03±0.84 51.38±1.17 94.05±0.45 81.71±0.95 61.67±0.95"
        ),
        "CTX": _figures(
            "62.76±0.99 82.21±1.00 79.49±0.89 80.63±0.88 75.57±0.64 "
            "72.68±0.82 51.58±1.11 95.34±0.37 82.65±0.76 59.90±1.02"
        ),
        "TSA ResNet-18": _figures(
            "59.50±1.10 78.20±1.20 72.20±1.00 74.90±0.90 77.30±0.70 "
            "67.60±0.90 44.70±1.00 90.90±0.60 82.50±0.80 59.00±1.00"
        ),
        "ALFA+fo-Proto-MAML": _figures(
            "52.80±1.11 61.87±1.51 63.43±1.10 69.75±1.05 70.78±0.88 "
            "59.17±1.16 41.49±1.17 85.96±0.77 60.78±1.29 48.11±1.14"
        ),
    },
}
"""Accuracy and 95% half-width, by source, method and dataset. All trained on ImageNet alone."""

ON_THE_PAPERS_BACKBONE = ("eTT", "FGSM-F", "WFRM")
NOTES = {
    "eTT": "eTT's figures appear to be quoted from eTT's own paper, not rerun, so the gains over "
    "them may owe something to other differences than the perturbation."
}

_STANDARD = {
    "split": "test",
    "protocol": "standard",
    "way": None,
    "shot": None,
    "query": None,
    "flat": False,
    "disjoint": False,
    "label_noise": 0,
}
_PAPER_RHO = {"fgsm-f": 0.01, "wfrm": 10.0}


def comparable_datasets(run: Run) -> list[str]:
    """A folder of images that happens to be called "dtd" is not the dataset that was published."""
    scored, datasets = {score.dataset for score in run.scores}, run.manifest.datasets
    return [name for name in DATASETS if name in scored and datasets.get(name, {}).get("official")]


def published_rows(run: Run, source: str) -> list[Row]:
    """A source's figures for the run's datasets, in the form of the run's own rows."""
    return [
        {"dataset": name, "method": method, "episodes": EPISODES}
        | dict(zip(("accuracy", "ci95"), figures[name], strict=True))
        for name in comparable_datasets(run)
        for method, figures in PUBLISHED[source].items()
    ]


def departures(manifest: Manifest) -> list[str]:
    """The ways in which this run is not the paper's experiment."""
    settings, found = manifest.settings, []
    if not any(launch.get("authors_checkpoint") for launch in manifest.launches):
        found.append(
            "the backbone is not the DINO ViT-S/16 that the authors trained on a 712-class ImageNet"
        )
    if changed := [key for key, value in _STANDARD.items() if settings.get(key, value) != value]:
        details = ", ".join(f"{key} {settings[key]}" for key in changed)
        found.append(f"this run departs from Meta-Dataset's protocol, with {details}")
    if settings.get("image_sampling") != "buffer":
        found.append("images are not drawn through Meta-Dataset's shuffle buffer")
    if (settings.get("resize"), settings.get("image_size")) != ("paper", 224):
        found.append("the preprocessing differs")
    for name, parts in manifest.methods.items():
        schedule, step = parts.get("schedule") or {}, parts.get("perturbation") or {}
        ours = schedule.get("steps"), schedule.get("lr"), step.get("rho"), step.get("alpha", 0.5)
        base = name.partition("@")[0]
        is_theirs = parts.get("adapter") and base in ("ett", *_PAPER_RHO)
        if is_theirs and ours != (40, "paper", _PAPER_RHO.get(base), 0.5):
            found.append("the learning rate, steps or rho are not the paper's")
    if any(entry.get("partial") for entry in manifest.datasets.values()):
        found.append("some data is partial")
    for name, entry in manifest.datasets.items():
        found += [f"for {name}, {caveat}" for caveat in entry.get("caveats", ())]
    return list(dict.fromkeys(found))
