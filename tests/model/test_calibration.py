import csv
import io
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from fsl_wfrm import DGModel, FewShotClassifier, InputError
from fsl_wfrm.images.probes import probes
from fsl_wfrm.model.answers import Answers
from fsl_wfrm.model.calibration import Calibration, HeldOut, Outline, fit_temperature
from tests.helpers import DATA, DEVICES, picture, write_classes, write_scenes

CLASSES = ["cat", "dog", "élan"]


def sample(indices, labels=range(3), noise=60):
    pairs = [(picture(label, index, noise=noise), label) for label in labels for index in indices]
    return [image for image, _ in pairs], [label for _, label in pairs]


def test_the_temperature_that_drew_the_labels_is_found():
    generator = torch.Generator().manual_seed(0)
    logits = 5 * torch.randn(20_000, 4, generator=generator, dtype=torch.float64)
    logits[::7, 0] = -torch.inf
    labels = (logits / 2.5).softmax(dim=1).multinomial(1, generator=generator)[:, 0]
    assert fit_temperature(logits, labels, torch.ones(20_000).double()) == pytest.approx(
        2.5, rel=0.03
    )


def test_a_few_right_answers_do_not_make_it_certain():
    logits = torch.eye(2, dtype=torch.float64).repeat(3, 1)
    temperature = fit_temperature(logits, logits.argmax(dim=1), torch.ones(6).double())
    assert 0.9 < (logits / temperature).softmax(dim=1).max() < 0.99


def test_an_outline_holds_out_as_if_it_had_never_seen_the_group():
    generator = torch.Generator().manual_seed(0)
    groups = torch.tensor([0, 1, 1, 2, 1, 4, 5, 6, 6, 7])  # One spans two classes.
    labels = torch.tensor([0, 0, 0, 1, 1, 1, 2, 2, 2, 2])
    features, made_up = (1 + torch.randn(14, 5, generator=generator)).split([10, 4])
    nearness, contrast = Outline(3 * features, made_up, [5], labels).held_out(groups)

    both = F.normalize(torch.cat([features, made_up]))
    scaled, is_own = both / both.var(dim=0).sum().sqrt(), np.arange(14) < 10
    for row, group in enumerate(groups):
        others = groups != group
        means = torch.stack([both[:10][others & (labels == label)].mean(0) for label in range(3)])
        torch.testing.assert_close(nearness[row], F.cosine_similarity(means, both[row]).max())
        seen = [*others.tolist(), *[True] * 4]
        ridge = Ridge(alpha=0.3).fit(scaled[seen], is_own[seen])
        assert contrast[row] == pytest.approx(ridge.predict(scaled[[row]])[0], abs=1e-4)


@pytest.mark.parametrize(("images", "slack"), [(10, 0.5), (400, 0.2)])
@pytest.mark.parametrize("share", [0.05, 0.3])
def test_known_images_are_rejected_at_the_rate_that_was_asked_for(share, images, slack):
    generator, rates = torch.Generator().manual_seed(0), []
    centres, made_up = (2 + torch.randn(18, 40, generator=generator)).split([2, 16])
    labels, groups = torch.arange(images + 500) % 2, torch.arange(images)
    for _ in range(1000 // images):
        features = centres[labels] + torch.randn(len(labels), 40, generator=generator)
        logits = torch.randn(len(labels), 2, generator=generator)
        outline = Outline(features[:images], made_up, [40], labels[:images])
        held_out = HeldOut(logits[:images], *outline.held_out(groups), labels[:images], groups)
        calibration = Calibration.fit(held_out, outline)
        familiarity = calibration.familiarity(logits[images:], features[images:])
        rates.append((familiarity < share).float().mean())
    assert np.mean(rates) == pytest.approx(share, rel=slack)


@pytest.mark.weights
def test_a_model_of_two_shots_keeps_its_flowers_and_turns_away_digits(flowers, tiny):
    paths = [path for own in flowers.values() for path in own[:2]]
    others = [path for own in flowers.values() for path in own[2:8]]
    classifier = tiny(method="auto", backbone="dinov2-small", image_size=70, reject=0.05)
    classifier.fit(paths, [path.parent.name for path in paths])
    assert classifier.predict(others).tolist().count(None) <= 3
    assert classifier.predict(load_digits().images[:10] / 16).tolist() == [None] * 10


def test_a_support_set_that_cannot_tell_says_so(cli, tiny, tmp_path):
    """Its own images are as varied as any foreign ones."""
    images = probes(32)[[0, 3, 5, 7, 8, 10, 12, 15]]
    tiny(method="instant").fit(images, [0, 1] * 4).save(tmp_path / "varied")
    tiny(method="instant").fit(*sample(range(8), noise=30)).save(tmp_path / "tight")
    picture(0, 0).save(new := tmp_path / "new.png")
    for name, is_weak in (("varied", True), ("tight", False)):
        assert ("may let" in cli("predict", tmp_path / name, new, "--reject", 0.05).err) == is_weak
        assert ("may let" in cli("info", tmp_path / name).out) == is_weak
    assert "may let" not in cli("predict", tmp_path / "varied", new).err


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["protonet", "wfrm", "wfrm-plus"])
def test_calibrating_changes_no_label_and_survives_saving(method, device, tiny, tmp_path):
    support, (queries, _) = sample(range(4)), sample(range(10, 20), range(5), noise=200)
    plain = tiny(method=method, device=device).fit(*support)
    calibrated = tiny(method=method, device=device, calibrate=True).fit(*support)
    assert np.array_equal(calibrated.predict(queries), plain.predict(queries))
    assert not np.allclose(calibrated.predict_proba(queries), plain.predict_proba(queries))
    calibrated.set_params(reject=0.2).save(tmp_path / "m")
    loaded = FewShotClassifier.load(tmp_path / "m", device=device)
    for call in ("predict", "predict_proba", "score_samples"):
        assert np.array_equal(getattr(loaded, call)(queries), getattr(calibrated, call)(queries))
    assert None in loaded.predict(queries)


@pytest.mark.parametrize("method", ["protonet", "instant", "linear-probe"])
def test_labels_that_mean_nothing_give_no_confidence(method, tiny):
    """A model knows its own support set well, so a temperature fitted to that would be sure."""
    images = [picture(label, 0) for label in range(60)]
    classifier = tiny(method=method, calibrate=True, steps=50).fit(images[:40], [0, 1] * 20)
    assert classifier.predict_proba(images[40:]).max(axis=1).mean() < 0.7


def test_identical_and_lone_images_give_finite_answers(tiny):
    same = [picture(0, 0)] * 4
    images, labels = sample(range(2), range(2))
    for support in ((same, [0, 0, 1, 1]), ([*images, *images, picture(2, 0)], [*labels * 2, 2])):
        assert np.isfinite(tiny(method="instant").fit(*support).predict_proba(images)).all()
    with pytest.raises(InputError, match="two different objects"):
        tiny(calibrate=True).fit(images[1:3], [0, 1])


def test_every_format_shows_a_rejection(cli, tiny, tmp_path):
    support = write_classes(tmp_path / "support", dict.fromkeys(CLASSES, 8), noise=30)
    tiny(method="instant").fit(support).save(model := tmp_path / "m")
    (new := tmp_path / "new").mkdir()
    picture(1, 0, noise=0).save(new / "known.png")
    picture(9, 0, noise=0).save(new / "strange.png")

    def predict(*flags):
        return cli("predict", model, new, "--reject", 0.05, *flags)

    known, strange = predict("--format", "json", "--top-k", 2).json()
    assert (known["label"], strange["label"]) == ("dog", None)
    assert strange["familiarity"] < 0.05 < known["familiarity"]
    assert strange["top"][0]["label"] in CLASSES
    rows = csv.DictReader(io.StringIO(predict("--format", "csv").out))
    assert [row["label"] for row in rows] == ["dog", ""]
    table = predict("--sort-into", tmp_path / "out", "--html", tmp_path / "p.html").out
    assert [line.split()[0] for line in table.splitlines()] == ["Label", "dog", "(none)"]
    assert (tmp_path / "out/none of these/strange.png").exists()
    assert (tmp_path / "p.html").read_text().count("None of these") == 1
    for share in (0, 1, 5, "nan"):
        predict("--reject", share).assert_refused("such as 0.05")


def test_rejecting_needs_a_calibrated_model(cli, toy_model, toy_images, tmp_path):
    cli("predict", toy_model, toy_images, "--reject", 0.05).assert_refused("--calibrate")
    cli("export", toy_model, tmp_path / "m.onnx", "--reject", 0.05).assert_refused("--calibrate")


def test_a_released_model_of_dg_is_calibrated_afterwards(cli, tmp_path):
    old, new = DATA / "v2/run/models/b/erm+wfrm/seed0.safetensors", tmp_path / "new.safetensors"
    images = write_classes(tmp_path / "images", {"ant": 12, "élan": 12})
    before = cli("score", old, images, "--calibrate-into", new, "--format", "json").json()
    assert cli("score", new, images, "--format", "json").json()["confusion"] == before["confusion"]

    loaded, truth = DGModel.load(new, reject=0.25), np.repeat([0, 1], 12)
    losses = [
        -np.log(m.predict_proba(images)[range(24), truth]).mean()
        for m in (loaded, DGModel.load(old))
    ]
    assert losses[0] < losses[1]
    assert 2 <= loaded.predict(images).tolist().count(None) <= 9
    again = DGModel.load(new).calibrate_on(images)
    assert again.predict_proba(images) == pytest.approx(loaded.predict_proba(images), abs=1e-4)


def test_the_support_set_cannot_calibrate_its_own_model(cli, toy_model, toy_images, tmp_path):
    model = shutil.copy(toy_model, tmp_path)
    result = cli("score", model, toy_images, "--calibrate-into", model)
    assert (result.status, "learned from all 8" in result.err) == (2, True)
    assert (tmp_path / toy_model.name).read_bytes() == toy_model.read_bytes()


@pytest.mark.parametrize("classes", [("cat", "dog"), (3, 7), (0.0, 1.0)])
def test_answers_with_a_rejected_image_can_be_printed(classes):
    answers = Answers.of([1, None], classes)
    assert str(answers) == f"[{classes[1]!r} None]"
    assert f"{classes[1]!r}, None" in repr(answers)


def test_groups_that_cannot_be_matched_to_the_images_are_refused(tiny, tmp_path, caplog):
    classifier = tiny(method="instant").fit(write_scenes(tmp_path / "support", objects=2))
    folder = write_scenes(tmp_path / "camera", objects=3, first=1)
    paths, labels = sorted(folder.glob("*/*")), list("aaabbb")
    shuffled = DataLoader(ImageFolder(folder, ToTensor()), shuffle=True)
    with pytest.raises(InputError, match="With a path"):
        classifier.calibrate_on(folder, groups=range(6))
    with pytest.raises(InputError, match="needs a path"):
        classifier.calibrate_on(paths, labels, groups="folders")
    with pytest.raises(InputError, match="shuffle"):
        classifier.calibrate_on(shuffled, groups=range(6))
    classifier.calibrate_on(paths, labels, groups=range(6))
    assert "Left out 2 image(s)" in caplog.text
