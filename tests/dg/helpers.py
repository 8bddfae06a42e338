import json
from dataclasses import replace
from itertools import product

import numpy as np
import torch
from safetensors.torch import load_file

from fsl_wfrm.backbones import Backbone
from fsl_wfrm.backbones.modules import build_module
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.dg.configurations import Configuration
from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.domains.domain import Domain
from fsl_wfrm.dg.domains.loading import load
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.dg.network.objective import Objective
from fsl_wfrm.dg.network.schedule import Schedule
from fsl_wfrm.dg.trainer import Trainer, Training
from fsl_wfrm.images.folders import File
from fsl_wfrm.runtime.progress import Meter, ignore_progress
from tests.helpers import encoded, picture

CLASSES = ("ant", "bee", "élan")
QUICK = {"backbone": "convnet", "image_size": 16, "steps": 6, "validate_every": 2, "lr": 0.05}
QUICK |= {"batch_size": 4, "precision": "fp32"}
FROZEN = {"recipe": "frozen", "backbone": "test_resnet", "weights": "random", "weight_decay": 0}
LR = 0.1


def flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in (QUICK | options).items()]


def write_domains(root, names="abc", classes=CLASSES, count=8):
    for number, name in enumerate(names):
        for label, own in enumerate(classes):
            (root / name / own).mkdir(parents=True)
            for index in range(count):
                image = picture(label, 100 * number + index, (20, 16), noise=60)
                image.save(root / name / own / f"{index}.png")
    return root


def weights(run_folder, *parts, seed=0):
    return load_file(run_folder.joinpath("models", *parts, f"seed{seed}.safetensors"))


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def split_of(domain, size=16):
    data = load(domain, size, Meter("", 0, ignore_progress), print)
    return Split(data, *data.domain.official_parts(0))


def toy_split(number, way=3):
    entries = [
        (File.in_memory("", encoded(picture(label, 100 * number + index))), str(label), None)
        for label in range(way)
        for index in range(4)
    ]
    return split_of(Domain.of(f"domain{number}", entries))


def extractor(kind="convnet"):
    architecture = {"type": "convnet"}
    if kind != "convnet":
        architecture = {"type": "timm", "name": kind, "arguments": {}}
    pixels = Conventions(mean=(0.5,) * 3, std=(0.25,) * 3)
    return Extractor(
        Backbone(kind, build_module(kind, architecture, 16), pixels, architecture), 16, None
    )


def toy_trainer(configuration, kind="convnet", ways=(3, 3, 3), **hardware):
    sources = [toy_split(number, way) for number, way in enumerate(ways)]
    training = Training.of(configuration, sources, seed=0, heterogeneous=len(set(ways)) > 1)
    return Trainer(replace(extractor(kind), **hardware), training)


class Bench:
    """A float64 trainer on three sources, whose first step is plain gradient descent."""

    def __init__(self, algorithm, objective=None, kind="convnet", ways=(3, 3, 3), **schedule):
        plain = {"lr": LR, "weight_decay": 0, "batch_size": 12, "steps": 10, "validate_every": 5}
        configuration = Configuration(
            algorithm, objective or Objective(), Schedule(**plain | schedule)
        )
        self.trainer = toy_trainer(configuration, kind, ways, dtype=torch.float64)
        self.algorithm = algorithm
        self.learner, self.network = self.trainer.learner, self.trainer.network

    def data(self, step=0):
        """Each source's images, between 0 and 1, and its labels."""
        images, labels = self.trainer.batches.draw(step)
        return images.permute(0, 3, 1, 2).double().div(255).chunk(3), labels.chunk(3)

    def step(self, step=0):
        return self.trainer.step(step, *self.trainer.batches.draw(step))


def parameters(module):
    return {k: v.detach().clone().requires_grad_() for k, v in module.named_parameters()}


def features(w, images):
    """The digits ConvNet, written out, as a function of the weights `w`."""
    functional, x = torch.nn.functional, (images - 0.5) / 0.25
    for layer in ("extractor.body.0", "extractor.body.3"):
        x = functional.conv2d(x, w[f"{layer}.weight"], w[f"{layer}.bias"])
        x = functional.max_pool2d(x.relu(), 2)
    return (x.flatten(1) @ w["extractor.body.7.weight"].T + w["extractor.body.7.bias"]).relu()


def head_loss(w, h, labels, rho=None, head=0):
    """Cross-entropy, or WFRM's loss with the gradient in closed form and α = 1/2."""
    weight, bias = w[f"heads.{head}.weight"], w[f"heads.{head}.bias"]

    def entropy(rows):
        return -(rows @ weight.T + bias).log_softmax(1)[np.arange(len(rows)), labels].mean()

    if rho is None:
        return entropy(h)
    with torch.no_grad():
        ascent = (h @ weight.T + bias).softmax(1) @ weight - weight[labels]
    return (entropy(h) + entropy(h + rho * ascent / ascent.norm(dim=1, keepdim=True))) / 2


def losses(w, images, labels, rho=None):
    pairs = zip(images, labels, strict=True)
    return torch.stack([head_loss(w, features(w, x), y, rho) for x, y in pairs])


def gradient(loss, w, **options):
    values = torch.autograd.grad(loss, list(w.values()), materialize_grads=True, **options)
    return dict(zip(w, values, strict=True))


def descended(w, loss, lr=LR):
    steps = gradient(loss, w, retain_graph=True)
    return {key: (w[key] - lr * steps[key]).detach().requires_grad_() for key in w}


def assert_weights(module, expected):
    actual = dict(module.named_parameters())
    torch.testing.assert_close({key: actual[key] for key in expected}, expected, rtol=0, atol=1e-9)


def write_decathlon(root, ways):
    (root / "annotations").mkdir(parents=True)
    for (number, name), part in product(enumerate(ways, start=1), ("train", "val")):
        categories = [{"id": number * 10**7 + c + 1, "name": f"c{c}"} for c in range(ways[name])]
        images, annotations = [], []
        for (label, category), index in product(enumerate(categories), range(6)):
            path = root / f"data/{name}/{part}/{label + 1:04d}/{index}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            picture(10 * number + label, index + 50 * len(part), noise=30).save(path)
            images.append({"id": 900 - len(images), "file_name": str(path.relative_to(root))})
            annotations.insert(0, {"image_id": images[-1]["id"], "category_id": category["id"]})
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"annotations/{name}_{part}.json").write_text(json.dumps(content))
    return root
