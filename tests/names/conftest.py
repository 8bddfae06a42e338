import string

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

from fsl_wfrm import FewShotClassifier
from tests.backbones.families import SIZE, VIT
from tests.helpers import randomise, write_classes
from tests.names.helpers import CLASSES, NOISE, images_of, normalised


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """The folder of a small random CLIP, whose last layer is set to know the names in CLASSES."""
    letters = string.ascii_lowercase + string.digits + ".,"
    pieces = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{c}</w>" for c in letters)]
    tokenizer = hf.CLIPTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[])
    text = {key: VIT[key] for key in VIT if key not in ("image_size", "patch_size")}
    text |= {"vocab_size": len(pieces), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = hf.CLIPConfig(text_config=text, vision_config=VIT, projection_dim=24)
    model = randomise(hf.CLIPModel(config))

    with torch.no_grad():
        pixels = normalised(images_of(range(200, 230))[0])
        features = F.normalize(model.get_image_features(pixel_values=pixels).pooler_output)
        truth = torch.eye(len(CLASSES)).repeat_interleave(30, dim=0) - 1 / len(CLASSES)
        square = features.T @ features + 0.1 * torch.eye(24)
        wanted = torch.linalg.solve(square, features.T @ truth).T
        sentences = [f"a photo of {name}." for name in CLASSES]
        tokens = tokenizer(sentences, padding=True, return_tensors="pt")
        states = model.text_model(**tokens).pooler_output
        weight = model.text_projection.weight
        weight += (torch.linalg.pinv(states) @ (wanted - states @ weight.T)).T

    folder = tmp_path_factory.mktemp("clip")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
    )
    return folder


@pytest.fixture(scope="session")
def named(clip):
    """Makes classifiers on that backbone."""
    return lambda method="auto", **flags: FewShotClassifier(
        method, **{"backbone": clip, "image_size": SIZE} | flags
    )


@pytest.fixture(scope="session")
def animals(tmp_path_factory):
    """Class folders of CLASSES, with three images each."""
    return write_classes(tmp_path_factory.mktemp("animals"), dict.fromkeys(CLASSES, 3), noise=NOISE)
