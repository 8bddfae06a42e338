"""The model's accuracy, on random images that it has never learned from."""

from collections.abc import Mapping
from dataclasses import dataclass

from fsl_wfrm.fewshot.labelling.journal import Decision
from fsl_wfrm.fewshot.labelling.learning import Learned
from fsl_wfrm.fewshot.labelling.pool import Pool, shuffled
from fsl_wfrm.images.likeness import group_images, image_digest, thumbnail
from fsl_wfrm.model.estimate import Estimate

_MOST_HELD_BACK = 300


def held_back(names: list[str]) -> list[str]:
    """A random fifth, or 300. Drawn later, a sample would lack whatever had been chosen by then."""
    return shuffled(names, b"check")[: min(_MOST_HELD_BACK, len(names) // 5)]


@dataclass(frozen=True)
class Check:
    estimate: Estimate | None
    """None until there is a model, and an image to count."""
    near_copies: int
    """Of images that were learned from. These, and the two kinds below, are not counted."""
    none_of_these: int
    skipped: int


def check(pool: Pool, learned: Learned | None, decisions: Mapping[str, Decision]) -> Check:
    """From the `decisions` on encoded check images."""
    verdicts = [decision.verdict for decision in decisions.values()]
    uncounted = verdicts.count("none"), verdicts.count("skip")
    pixels = pool.pixels([name for name in decisions if decisions[name].label is not None])
    if learned is None or not pixels:
        return Check(None, 0, *uncounted)

    truths = [decisions[name].label for name in pixels]
    everything = [*pixels.values(), *pool.pixels(list(learned.labels)).values()]
    digests, thumbnails = list(map(image_digest, everything)), list(map(thumbnail, everything))
    labels = [*truths, *learned.labels.values()]
    groups = group_images(digests, thumbnails, labels, given=[None] * len(labels))
    seen = set(groups[len(pixels) :].tolist())
    hits, own_groups = [], []
    for row in learned.predict(pool, list(pixels)):
        if groups[row.position] not in seen:
            hits.append(learned.model.classes[row.best(1)[0][0]] == truths[row.position])
            own_groups.append(groups[row.position])
    estimate = Estimate.of(hits, own_groups) if hits else None
    return Check(estimate, len(pixels) - len(hits), *uncounted)
