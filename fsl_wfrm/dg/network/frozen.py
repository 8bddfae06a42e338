"""`--recipe frozen`: each image is encoded once, and only linear layers are trained."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.dg.domains.loading import Loaded
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.model.model import Predictor
from fsl_wfrm.model.readout import LinearReadout
from fsl_wfrm.results.recorder import Recorder
from fsl_wfrm.runtime.checkpoint import Checkpoint
from fsl_wfrm.runtime.devices import upload
from fsl_wfrm.runtime.progress import Meter, OnProgress


class Encoded(nn.Module):
    """Stands in for the extractor. Its "images" are [B, width] features, of mean length 1.

    That gives ρ, the rate and the decay one meaning for every backbone. An algorithm that shapes
    features gets a linear map to do it with, which starts as the identity.
    """

    mean: Tensor
    length: Tensor

    def __init__(self, trained_on: Tensor, mapped: bool) -> None:
        super().__init__()
        self.width = trained_on.shape[1]
        self.map = nn.Parameter(torch.eye(self.width)) if mapped else None
        self.register_buffer("mean", torch.zeros(()), persistent=False)  # Has the device and type.
        self.register_buffer("length", trained_on.norm(dim=1).mean().clamp(min=1e-12))

    def scale(self, features: Tensor) -> Tensor:
        return upload(features, self.mean.device) / self.length

    def normalise(self, features: Tensor) -> Tensor:
        return features

    def forward(self, features: Tensor) -> Tensor:
        return features if self.map is None else F.linear(features, self.map)


def folded_readout(state: Mapping[str, Tensor]) -> LinearReadout:
    """From a trained network's state, the one linear layer that takes the backbone's features."""
    weight = state["heads.0.weight"] / state.get("extractor.length", 1)
    if "extractor.map" in state:
        weight = weight @ state["extractor.map"]
    return LinearReadout(weight, state["heads.0.bias"])


def with_features(
    domains: Sequence[Loaded],
    extractor: Extractor,
    recorder: Recorder,
    checkpoint_seconds: float,
    progress: OnProgress,
) -> list[Loaded]:
    """The run keeps each domain's features, so that a further method finds them ready."""
    predictor = Predictor(extractor.model(None, (), {}), extractor.device, extractor.dtype)
    meter, encoded = Meter("encoding", sum(len(data.pixels) for data in domains), progress), []
    for data in domains:
        identity = json.dumps([data.fingerprint, recorder.settings])
        name = hashlib.sha256(identity.encode()).hexdigest()
        kept = Checkpoint(recorder.folder / "features" / f"{name[:32]}.pt", checkpoint_seconds)
        stored = kept.read()
        chunks = [stored["features"]] if stored else []
        done = sum(map(len, chunks))
        meter.advance(done)
        while done < len(data.pixels):
            pixels = np.array(data.pixels[done : done + predictor.batch_size])
            chunks.append(predictor.outputs(torch.from_numpy(pixels))["features"])
            done += len(pixels)
            if kept.is_due() or done == len(data.pixels):
                kept.write({"features": torch.cat(chunks)})
            meter.advance(len(pixels))
        encoded.append(replace(data, features=torch.cat(chunks)))
    return encoded
