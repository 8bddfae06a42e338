"""Visual Decathlon's score (Rebuffi et al., 2017)."""

from collections.abc import Mapping

BASELINE_ERRORS = {
    "imagenet12": 40.13,
    "cifar100": 17.88,
    "daimlerpedcls": 7.18,
    "gtsrb": 2.47,
    "omniglot": 12.31,
    "svhn": 3.45,
    "aircraft": 39.66,
    "dtd": 44.47,
    "vgg-flowers": 18.59,
    "ucf101": 48.80,
}


def decathlon_score(accuracies: Mapping[str, float]) -> float:
    """From percentages. A dataset gives 1,000 if perfect, and 0 at twice the baseline's error."""
    return sum(
        1000 * max(0, 1 - (100 - accuracy) / (2 * BASELINE_ERRORS[name])) ** 2
        for name, accuracy in accuracies.items()
    )
