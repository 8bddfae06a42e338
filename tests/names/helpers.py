import numpy as np
import torch

from tests.helpers import picture

CLASSES = ("ant", "bee", "cow", "dog", "elk")
NOISE = 90


def images_of(indices, classes=CLASSES):
    """Those images of each class, and their labels."""
    pairs = [(label, index) for label in range(len(classes)) for index in indices]
    images = [picture(label, index, noise=NOISE) for label, index in pairs]
    return images, [classes[label] for label, _ in pairs]


def normalised(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
