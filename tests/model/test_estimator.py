"""What Python callers may give a model, and what they get back."""

import pickle

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fsl_wfrm import DGModel, FewShotClassifier, InputError
from tests.helpers import DATA, picture, write_classes

IMAGES = [picture(label, index, noise=10) for index in range(4) for label in range(3)]
LABELS = ["wren", "gull", "007"] * 4


def test_datasets_and_loaders_give_the_model_of_their_folder(tiny, toy_images, toy_model):
    paths = sorted(toy_images.glob("*/*"))
    expected = FewShotClassifier.load(toy_model).predict_proba(paths)
    tensors = ImageFolder(toy_images, transforms.ToTensor())
    for source in (ImageFolder(toy_images), Subset(tensors, range(8)), DataLoader(tensors, 3)):
        classifier = tiny().fit(source)
        assert classifier.classes_.tolist() == ["cat", "dog", "élan"]
        assert np.array_equal(classifier.predict_proba(source), expected)
    assert np.array_equal(classifier.predict_proba(toy_images), expected)
    shuffled = DataLoader(tensors, 3, shuffle=True)
    assert np.array_equal(tiny().fit(shuffled).predict_proba(paths), expected)
    assert classifier.score(shuffled) == classifier.score(toy_images) == 1


def test_numbers_stay_numbers_where_a_dataset_has_no_names_for_them(tiny, toy_images):
    renumbered = ImageFolder(toy_images, target_transform=lambda label: 2 - label)
    assert tiny().fit(renumbered).predict(toy_images).tolist() == [2] * 3 + [1] * 4 + [0]
    pixels = torch.tensor(np.stack(IMAGES)).permute(0, 3, 1, 2).bfloat16() / 255
    classifier = tiny().fit(TensorDataset(pixels, torch.tensor([5, 7, 9] * 4)))
    assert classifier.predict(DataLoader(TensorDataset(pixels), 5)).tolist() == [5, 7, 9] * 4


def test_mistakes(tiny, toy_images, toy_model, tmp_path):
    normalising = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.2)])
    with pytest.raises(InputError, match="already normalised"):
        tiny().fit(ImageFolder(toy_images, normalising))
    with pytest.raises(InputError, match="with one label"):
        tiny().fit(TensorDataset(torch.zeros(2, 3, 8, 8)))
    classifier = FewShotClassifier.load(toy_model)
    with pytest.raises(InputError, match="There are no images"):
        classifier.predict(tmp_path)
    with pytest.raises(InputError, match='does not know "fox"'):
        classifier.score(ImageFolder(write_classes(tmp_path, {"cat": 1, "fox": 1})))


@pytest.mark.parametrize(("method", "width"), [("wfrm", 32), ("instant", 32), ("wfrm-plus", 64)])
def test_it_is_a_step_of_a_pipeline(method, width, tiny):
    pipeline = make_pipeline(tiny(method=method), StandardScaler(), LogisticRegression())
    assert pipeline.fit(IMAGES[:6], LABELS[:6]).score(IMAGES, LABELS) == 1
    assert pipeline[0].transform(IMAGES).shape == (12, width)


@pytest.mark.parametrize("container", ["default", "pandas"])
def test_a_pipeline_can_choose_its_output(container, tiny):
    pipeline = make_pipeline(tiny(method="protonet"), StandardScaler())
    table = pipeline.set_output(transform=container).fit_transform(IMAGES, LABELS)
    expected = StandardScaler().fit_transform(np.asarray(pipeline[0].transform(IMAGES)))
    np.testing.assert_allclose(table, expected, atol=1e-4)
    if container == "pandas":
        assert list(table.columns) == [f"fewshotclassifier{index}" for index in range(32)]


def test_partial_fit_has_a_column_for_each_class_that_it_was_told_of(tiny):
    classifier = tiny(method="protonet").partial_fit(IMAGES[:2], LABELS[:2], classes=LABELS[:3])
    assert classifier.classes_.tolist() == ["007", "gull", "wren"]
    probabilities = classifier.predict_proba(IMAGES[:2])
    assert probabilities.argmax(axis=1).tolist() == [2, 1]
    assert probabilities[:, 0].tolist() == [0, 0]
    with pytest.raises(InputError, match=r"heron.*not among"):
        classifier.partial_fit(IMAGES[2:3], ["heron"])
    assert classifier.partial_fit(IMAGES[2:3], LABELS[2:3]).predict(IMAGES).tolist() == LABELS


def test_decisions_are_the_logits_of_the_probabilities(tiny):
    three = tiny(calibrate=True).fit(IMAGES, LABELS)
    assert softmax(three.decision_function(IMAGES), 1) == pytest.approx(
        three.predict_proba(IMAGES), abs=1e-6
    )
    two = tiny().fit(IMAGES[:2], LABELS[:2])
    assert expit(two.decision_function(IMAGES)) == pytest.approx(
        two.predict_proba(IMAGES)[:, 1], abs=1e-6
    )


@pytest.mark.parametrize("classes", [[1, 2, 3], 3, None])
def test_only_names_in_a_datasets_classes_rename_its_labels(classes, tiny):
    dataset = TensorDataset(torch.tensor(np.stack(IMAGES)), torch.tensor([1, 2, 3] * 4))
    dataset.classes = classes
    assert tiny(method="protonet").fit(dataset).predict(dataset).tolist() == [1, 2, 3] * 4


def test_a_loader_of_lists_is_refused_and_not_read_as_channels(toy_images, toy_model):
    classifier, paths = FewShotClassifier.load(toy_model), list(map(str, toy_images.glob("*/*")))
    for samples in (torch.rand(6, 3, 8, 8), IMAGES, paths):
        with pytest.raises(InputError, match="Give its dataset"):
            classifier.predict(DataLoader(samples, 3, collate_fn=list))
    folder = ImageFolder(toy_images)
    columns = DataLoader(folder, 3, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    assert classifier.score(columns) == 1


def test_score_matches_numbers_to_folders_and_warns_of_other_labels(tiny, caplog):
    classifier = tiny(method="protonet").fit(IMAGES, ["0", "1", "2"] * 4)
    assert classifier.score(IMAGES, [0, 1, 2] * 4) == 1
    assert classifier.score(IMAGES[:4], [0, 1, 2, 7]) == 0.75
    assert 'does not know "7"' in caplog.text


@pytest.mark.parametrize("classes", [["a", "(none)"], [-1, 4], [0.0, 1.0], [False, True]])
def test_a_rejected_image_is_none_to_callers_and_wrong_to_scikit_learn(classes, tiny):
    images = [picture(index % 2, index, noise=30) for index in range(16)]
    labels, foreign = classes * 8, picture(7, 0, noise=0)
    classifier = tiny(method="protonet", reject=0.01).fit(images, labels)
    queries = [picture(0, 0, noise=0), picture(1, 0, noise=0), foreign]
    answers, expected = classifier.predict(queries), [*classes, None]
    assert answers.tolist() == list(answers) == expected
    assert answers[2] is None
    assert answers[1:].copy()[-1] is None
    assert None in answers
    assert (answers == expected).all()
    assert (answers != None).tolist() == [True, True, False]  # noqa: E711
    assert pickle.loads(pickle.dumps(answers)).tolist() == expected
    assert np.concatenate([answers, answers]).tolist() == expected * 2
    assert get_scorer("f1_macro")(classifier, queries, [*classes, classes[0]]) == pytest.approx(
        5 / 9
    )
    assert get_scorer("accuracy")(classifier, [foreign] * 2, classes) == 0
    for truth in classes:
        assert get_scorer("accuracy")(classifier, queries, [*classes, truth]) == 2 / 3


def test_cross_validation_counts_rejections_as_its_own_score_does(tiny):
    images = [picture(index % 2, index, noise=30) for index in range(16)]
    arguments = tiny(method="instant", reject=0.5), images, ["a", "b"] * 8
    scores = cross_val_score(*arguments, cv=2, scoring="accuracy", error_score="raise")
    assert scores.tolist() == cross_val_score(*arguments, cv=2).tolist()
    assert 0 < scores.mean() < 1


def test_a_model_of_dg_keeps_its_reject(cli, tmp_path):
    images = write_classes(tmp_path / "images", {"ant": 6, "élan": 6})
    model = DGModel.load(DATA / "v2/run/models/b/erm+wfrm/seed0.safetensors", reject=None)
    model.calibrate_on(images).reject = 0.5
    model.save(tmp_path / "m")
    rows = cli("predict", tmp_path / "m", images, "--format", "json").json()
    expected = model.predict(images).tolist()
    assert None in expected
    assert [row["label"] for row in rows] == expected
    assert DGModel.load(tmp_path / "m").reject == 0.5
