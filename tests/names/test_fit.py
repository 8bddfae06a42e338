import os
import shutil

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors import safe_open

from fsl_wfrm import FewShotClassifier, InputError, LabelProject
from fsl_wfrm.backbones import text
from tests.backbones.test_generic import run_onnx
from tests.helpers import DEVICES, write_classes
from tests.names.helpers import CLASSES, NOISE, images_of, normalised

METHODS = ("zero-shot", "instant+names", "tip-adapter", "gda")
QUERIES, TRUTH = images_of(range(100, 120))


@pytest.mark.parametrize("device", DEVICES)
def test_zero_shot_gives_the_logits_of_transformers_clip(clip, named, device):
    ours = named("zero-shot", device=device).fit(*images_of([0])).decision_function(QUERIES)
    model, tokenizer = hf.AutoModel.from_pretrained(clip), hf.AutoTokenizer.from_pretrained(clip)
    tokens = tokenizer([f"a photo of {c}." for c in CLASSES], padding=True, return_tensors="pt")
    with torch.no_grad():
        theirs = model(**tokens, pixel_values=normalised(QUERIES)).logits_per_image
        np.testing.assert_allclose(ours / 100, theirs / model.logit_scale.exp(), atol=2e-4)


@pytest.mark.skipif(
    not os.environ.get("FSL_WFRM_LARGE_WEIGHTS"), reason="set FSL_WFRM_LARGE_WEIGHTS=1 to download"
)
@pytest.mark.weights
def test_zero_shot_gives_the_logits_of_the_real_siglip(flowers):
    name, kinds = "google/siglip-base-patch16-224", ["daisy", "roses", "sunflowers"]
    # Already of the model's size, since the processor resizes with another library than Pillow.
    images = [Image.open(flowers[kind][0]).resize((224, 224)) for kind in kinds]
    classifier = FewShotClassifier("zero-shot", backbone=name).fit(images, kinds)
    model, processor = hf.AutoModel.from_pretrained(name), hf.AutoProcessor.from_pretrained(name)
    sentences = [f"a photo of {kind}." for kind in kinds]
    inputs = processor(text=sentences, images=images, padding="max_length", return_tensors="pt")
    with torch.no_grad():
        theirs = (model(**inputs).logits_per_image - model.logit_bias) / model.logit_scale.exp()
    ours = classifier.decision_function(images) / 100
    print("Largest difference in a cosine:", np.abs(ours - theirs.numpy()).max())
    np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert ours.argmax(axis=1).tolist() == [0, 1, 2]


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_model_needs_no_text_tower_and_queries_stand_alone(method, clip, named, tmp_path):
    backbone, path = shutil.copytree(clip, tmp_path / "clip"), tmp_path / "model.safetensors"
    classifier = named(method, backbone=backbone, calibrate=True).fit(*images_of(range(3)))
    assert classifier.held_out_["images"] == 15
    assert classifier.score(QUERIES, TRUTH) > 0.5
    together = classifier.predict_proba(QUERIES)
    classifier.save(path, embed_backbone=True)
    shutil.rmtree(backbone)
    with safe_open(path, "pt") as file:
        assert not [key for key in file.keys() if "text" in key]  # noqa: SIM118
    loaded = FewShotClassifier.load(path)
    alone = [loaded.predict_proba([image])[0] for image in QUERIES[::10]]
    np.testing.assert_allclose(alone, together[::10], atol=1e-4)


def test_the_exported_model_agrees_with_predict(named, tmp_path):
    classifier = named("instant+names").fit(*images_of(range(2)))
    exported = run_onnx(classifier, tmp_path / "model.onnx", QUERIES[::10])
    np.testing.assert_allclose(exported, classifier.predict_proba(QUERIES[::10]), atol=1e-4)


def test_auto_uses_names_that_help_even_at_one_shot(named):
    auto, instant = (named(method).fit(*images_of([0])) for method in ("auto", "instant"))
    assert auto.method_ == "instant+names"
    assert auto.score(QUERIES, TRUTH) > instant.score(QUERIES, TRUTH) + 0.05


def test_auto_is_instant_where_the_names_mislead(named):
    images, labels = images_of(range(3), CLASSES[1:] + CLASSES[:1])
    auto, instant = (named(method).fit(images, labels) for method in ("auto", "instant"))
    assert (auto.method_, auto.held_out_) == ("instant", instant.held_out_)
    np.testing.assert_array_equal(auto.predict_proba(QUERIES), instant.predict_proba(QUERIES))


def test_fit_says_why_and_calibrates_what_it_keeps(cli, clip, animals, tmp_path):
    arguments = ("--backbone", clip, "--out", tmp_path / "m.safetensors", "--format", "json")
    found = cli("fit", animals, *arguments).json()
    assert (found["method"], found["calibrated"]) == ("instant+names", True)
    assert found["reason"].startswith("the class names help (alone they label 1")
    assert found["held_out"]["images"] == 15


def test_an_update_keeps_the_prompts_and_the_table(cli, clip, named, tmp_path):
    path, table, config = (tmp_path / name for name in ("m.safetensors", "names.csv", "fit.toml"))
    everything = write_classes(tmp_path / "old", dict.fromkeys("abc", 2), noise=NOISE)
    (tmp_path / "new").mkdir()
    shutil.move(everything / "c", tmp_path / "new")
    table.write_text("class,name\na,ant\nb,bee\nc,cow\n")
    config.write_text('prompt = ["a photo of {}.", "{}, drawn"]')
    flags = ("--method", "zero-shot", "--names", table, "--config", config, "--keep-images")
    assert cli("fit", everything, "--backbone", clip, "--out", path, *flags).status == 0
    table.unlink()
    assert cli("fit", tmp_path / "new", "--update", path, "--out", path).status == 0

    fresh = named("zero-shot", prompt=["a photo of {}.", "{}, drawn"])
    expected = fresh.fit(*images_of([0], CLASSES[:3])).predict_proba(QUERIES)
    updated = FewShotClassifier.load(path).predict_proba(QUERIES)
    np.testing.assert_allclose(updated, expected, atol=1e-4)


def test_an_update_never_drops_the_names_unasked(cli, clip, animals, tmp_path):
    path = tmp_path / "m.safetensors"
    cli("fit", animals, "--backbone", clip, "--out", path, "--keep-images", "--embed-backbone")
    update = ("fit", animals, "--update", path, "--out", path, "--format", "json")
    cli(*update).assert_refused("holds no text tower", "--backbone")
    assert cli(*update, "--backbone", clip).json()["method"] == "instant+names"
    assert cli(*update, "--method", "instant").json()["method"] == "instant"


@pytest.mark.parametrize("flags", [("--method", "instant+names"), ("--prompt", "a {}")])
def test_a_backbone_with_no_text_tower_is_refused(flags, cli, tiny_backbone, animals, tmp_path):
    backbone = ("--backbone", tiny_backbone, "--image-size", 32)
    outcome = cli("fit", animals, *backbone, "--out", tmp_path / "m.safetensors", *flags)
    outcome.assert_refused("a text tower, as", "google/siglip-base-patch16-224")


def test_without_a_tokenizer_auto_goes_on_and_zero_shot_is_refused(clip, named, tmp_path, caplog):
    bare = shutil.copytree(clip, tmp_path / "clip", ignore=shutil.ignore_patterns("tokenizer*"))
    assert named(backbone=bare).fit(*images_of([0])).method_ == "instant"
    assert "The class names are left out" in caplog.text
    with pytest.raises(InputError, match="has no tokenizer"):
        named("zero-shot", backbone=bare).fit(*images_of([0]))


def test_a_sentence_is_never_cut_short(named):
    with pytest.raises(InputError, match="reads at most 77"):
        named("zero-shot", prompt="very " * 20 + "{}").fit(*images_of([0]))


def test_label_starts_from_the_names_and_reads_each_once(clip, tmp_path, monkeypatch):
    loads, load = [], text.load_text_tower
    monkeypatch.setattr(text, "load_text_tower", lambda *a: loads.append(1) or load(*a))
    folder = write_classes(tmp_path / "images", dict.fromkeys(CLASSES, 8), noise=NOISE)

    def share_right(guesses):
        return np.mean([guess.image.startswith(guess.label) for guess in guesses])

    with LabelProject(folder, tmp_path / "project", classes=CLASSES, backbone=clip) as project:
        project.encode()
        first = project.suggest(30)
        assert share_right(first) > 0.6
        assert {guess.probability for guess in first} == {None}
        for name in CLASSES[:3]:
            project.label(
                [guess.image for guess in first if guess.image.startswith(name)][:2], name
            )
        later = project.suggest(20)
        assert share_right(later) > 0.6
        assert {guess.label for guess in later} == set(CLASSES)  # Two have no label yet.
        assert FewShotClassifier.load(project.save_model()).method_ == "instant+names"
    assert len(loads) == 1
