"""Small real files for the tests."""

import io
import json
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

from fsl_wfrm.backbones.adaptation import UNADAPTED
from fsl_wfrm.episodes.spec import ClassSpec, DatasetSpec
from fsl_wfrm.fewshot.finetune import Fitted
from fsl_wfrm.fewshot.methods.method import METHODS

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
VIT_METHODS = [name for name, own in METHODS.items() if name != "tsa" and not own.reads_names]


def shared(name):
    """A file of real data that cannot be committed, from a folder beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def randomise(model, seed=0):
    """Fresh models have zero biases and unit norms, which would hide mistakes.

    The stored samples in tests/data depend on these values, which no library's upgrade changes.
    """
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            random = np.random.RandomState([seed, *name.encode()])
            noise = torch.from_numpy(random.uniform(-1.7, 1.7, parameter.shape))
            if parameter.ndim in (2, 4):
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
            elif name.endswith(("weight", "gamma", "lambda1")):
                parameter.copy_(1 + 0.2 * noise)
            else:
                parameter.copy_(0.2 * noise)
    return model.eval()


def tiny_vit(seed=0, **options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    return randomise(VisionTransformer(**{**sizes, "num_classes": 0, **options}), seed)


def encode(encoder, images, adaptation=UNADAPTED):
    return Fitted(adaptation, readout=None).features(encoder, images)


def picture(label, index, size=(32, 32), noise=150):
    """A noisy copy of a pattern that depends on the label."""
    pattern = np.random.RandomState(label).randint(0, 256, (4, 4, 3))
    pixels = pattern + np.random.RandomState([label, index]).normal(0, noise, pattern.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).resize(size)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write_classes(root, sizes, **options):
    """Class folders of PNG files, from a mapping of names to counts."""
    for label, (name, size) in enumerate(sizes.items()):
        (root / name).mkdir(parents=True)
        for index in range(size):
            picture(label, index, **options).save(root / name / f"{index:02d}.png")
    return root


def scene(number, copy=0):
    """One object with fine detail of its own. Copies differ in exposure, noise and place."""
    random, detail = np.random.RandomState(number), 0
    for side in (5, 12, 26):
        layer = Image.fromarray(random.randint(0, 256, (side, side, 3), np.uint8))
        detail += np.asarray(layer.resize((68, 68), Image.Resampling.BICUBIC)) / 3
    random = np.random.RandomState([number, copy])
    x, y = random.randint(1, 4, 2)
    pixels = detail[y : y + 64, x : x + 64] * random.uniform(0.85, 1.15)
    return Image.fromarray(random.normal(pixels, 2).clip(0, 255).astype(np.uint8))


def write_scenes(root, objects, copies=1, first=0):
    """Classes "a" and "b", of objects that have nothing in common."""
    for label, name in enumerate("ab"):
        (root / name).mkdir(parents=True)
        for index, copy in product(range(first, first + objects), range(copies)):
            scene(2 * index + label, copy).save(root / name / f"{index}_{copy}.png")
    return root


@dataclass
class SpecOnly:
    """Enough of a store for a sampler, which reads no pixels."""

    spec: DatasetSpec

    @classmethod
    def of(cls, sizes, groups=None):
        groups = groups or [None] * len(sizes)
        classes = [ClassSpec(f"c{i}", n, "test", groups[i]) for i, n in enumerate(sizes)]
        return cls(DatasetSpec("toy", tuple(classes)))


def documented_code(page, word):
    """The one Python example on a page of the docs that mentions `word`."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (code,) = (code for code in re.findall(r"(?s)```python\n(.*?)```", text) if word in code)
    return code


def save_timm_folder(folder, architecture, **arguments):
    model = randomise(timm.create_model(architecture, **arguments))
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": architecture, "model_args": arguments}
    config["pretrained_cfg"] = model.pretrained_cfg
    (folder / "config.json").write_text(json.dumps(config))
    return model


def flat_spec(name, sizes, splits=None):
    """An official spec, from a mapping of class names to counts. All test, unless `splits`."""
    counts = splits or (0, 0, len(sizes))
    return {
        "__class__": "DatasetSpecification",
        "name": name,
        "file_pattern": "{}.tfrecords",
        "classes_per_split": dict(zip(("TRAIN", "VALID", "TEST"), counts, strict=True)),
        # The real ones are not always in order either.
        "class_names": dict(reversed(list(enumerate(sizes)))),
        "images_per_class": dict(enumerate(sizes.values())),
    }


def write_records(folder, spec, files):
    """The official layout, written by an independent library. `files` is by class id."""
    from tfrecord import TFRecordWriter

    folder.mkdir(parents=True)
    (folder / "dataset_spec.json").write_text(json.dumps(spec))
    for label, images in files.items():
        writer = TFRecordWriter(str(folder / f"{label}.tfrecords"))
        for image in images:
            writer.write({"image": (image, "byte"), "label": (label, "int")})
        writer.close()
    return folder


def write_pmf(folder, spec, files):
    folder.mkdir(parents=True)
    (folder / "dataset_spec.json").write_text(json.dumps(spec))
    for label, images in files.items():
        with h5py.File(folder / f"{label}.h5", "w") as file:
            for key, position in enumerate(np.random.RandomState(label).permutation(len(images))):
                file[f"{key}/image"] = np.array(Image.open(io.BytesIO(images[position])))
                file[f"{key}/label"] = np.array([label], np.int32)
                file[f"{key}/id"] = np.int64(position * 999)
    return folder
