"""Calibrating a finished model on labelled images that it has not learned from."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from fsl_wfrm.errors import InputError, quoted
from fsl_wfrm.images.probes import probes
from fsl_wfrm.model.calibration import Calibration, HeldOut, Outline
from fsl_wfrm.model.model import Model, Predictor


def recalibrated(
    model: Model,
    logits: NDArray[np.float32],
    features: NDArray[np.float32],
    labels: NDArray[np.int_],
    groups: NDArray[np.int_],
) -> Model:
    """From the model's outputs for different images, their classes' indices and their groups."""
    objects = [len(set(groups[labels == index])) for index in range(len(model.classes))]
    if few := [name for name, count in zip(model.classes, objects, strict=True) if count < 2]:
        raise InputError(
            "Calibrating needs images of two or more different objects in each class, from "
            f"outside the support set. Add some of {quoted(few[:10])}."
        )
    scores, embeddings, truth, members = map(torch.as_tensor, (logits, features, labels, groups))
    made_up = Predictor(model).outputs(torch.from_numpy(probes(model.image_size)))
    # A calibrated model has divided its logits by this, and the new calibration starts without it.
    temperature = float(model.calibration.temperature) if model.calibration else 1.0
    outline = Outline(embeddings, made_up["features"], [embeddings.shape[1]], truth)
    held_out = HeldOut(temperature * scores, *outline.held_out(members), truth, members)
    calibration = Calibration.fit(held_out, outline)
    training = model.training | {
        "calibrated_on": len(labels),
        "rejection_is_weak": calibration.is_weak(outline, temperature * made_up["logits"]),
    }
    return replace(model, calibration=calibration, training=training)
