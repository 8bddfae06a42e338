"""Files written by released versions must open whole, for ever. Never regenerate the samples."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from fsl_wfrm import DGModel, FewShotClassifier, InputError, evaluate, evaluate_dg
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.parts import ProxyAnchor, choose_method
from fsl_wfrm.report.render import render
from fsl_wfrm.results import load_run
from fsl_wfrm.results.manifest import FORMAT_VERSION
from tests.helpers import DATA, picture, save_timm_folder

V1, V2, V3, V4 = (DATA / f"v{version}" for version in range(1, 5))


def test_a_version_1_store():
    with Store(V1 / "store.h5") as store:
        assert (store.name, store.format_version, store.spec.partial) == ("sample", 1, False)
        assert [(c.name, c.size, c.split, c.group) for c in store.spec.classes] == [
            ("naïve/0", 2, "train", None),
            ("naïve/1", 2, "val", None),
            *((f"naïve/{label}", 6, "test", "letters") for label in range(2, 8)),
        ]
        for label, entry in enumerate(store.spec.classes):
            for index in range(entry.size):
                image = store.image(store.spec.starts[label] + index)
                assert np.array_equal(image, picture(label, index, size=(4, 4)))


def test_a_version_1_store_gives_the_same_episodes():
    with Store(V1 / "store.h5") as store:
        episode = Sampler(store, seed=7).episode(417)
    assert episode.support_images == (4, 8, 28, 34, 39, 13, 15, 19)


def test_a_version_1_run():
    rows = load_run(V1 / "run").summary()
    assert [(row["method"], row["episodes"]) for row in rows] == [("protonet", 2), ("wfrm", 2)]
    assert [row["accuracy"] for row in rows] == pytest.approx([46.11, 48.33], abs=0.005)


def test_a_version_1_run_can_be_extended_and_repeated(tiny_backbone, tmp_path):
    options = {"backbone": tiny_backbone, "image_size": 32, "steps": 3, "precision": "fp32"}
    folder = shutil.copytree(V1 / "run", tmp_path / "run")
    extended = evaluate(V1 / "store.h5", "protonet,wfrm", 3, folder, **options)
    repeated = evaluate(V1 / "store.h5", "protonet,wfrm", 3, **options)
    assert extended.summary() == repeated.summary()


def test_a_version_1_model(tiny_backbone):
    classifier = FewShotClassifier.load(V1 / "model.safetensors", backbone=tiny_backbone)
    assert (classifier.method_, classifier.classes_.tolist()) == ("wfrm", ["007", "cat", "élan"])
    probabilities = classifier.predict_proba([picture(label, 9, (50, 40)) for label in range(2)])
    expected = [[0.32499, 0.32428, 0.35073], [0.33744, 0.31646, 0.3461]]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_a_version_2_run():
    run = load_run(V2 / "run")
    (row,) = run.summary()
    assert (row["dataset"], row["method"], row["episodes"]) == ("b", "erm+wfrm", 1)
    assert [(t.values, t.total) for t in run.trials] == [({"rho": 0.1}, 8), ({"rho": 1.0}, 8)]
    assert row["accuracy"] == 50.0
    assert render(run, "html").count("<img") == 4


def test_a_version_2_run_can_be_extended_and_repeated(tmp_path):
    save_timm_folder(tmp_path / "tiny", "resnet10t", channels=[2, 2, 2, 4], stem_width=4)
    options = {"backbone": tmp_path / "tiny", "image_size": 16, "perturbation": "wfrm"}
    options |= {"target": "b", "rho": [0.1, 1], "steps": 3, "lr": 0.05, "precision": "fp32"}
    folder = shutil.copytree(V2 / "run", tmp_path / "run")
    extended = evaluate_dg(V2 / "domains.zip", folder, seeds=2, **options)
    repeated = evaluate_dg(V2 / "domains.zip", tmp_path / "again", seeds=2, **options)
    assert extended.summary() == repeated.summary()
    stored, fresh = (run.trials[0].curves["perturbed_loss"] for run in (extended, repeated))
    assert fresh == pytest.approx(stored, rel=0.01)


def test_a_version_2_model():
    model = DGModel.load(V2 / "run/models/b/erm+wfrm/seed0.safetensors")
    assert model.classes_.tolist() == ["ant", "élan"]
    features = model.transform(picture(0, 9, (50, 40)))
    np.testing.assert_allclose(features, [[0.51909, 0.59145, 0.0, 0.0]], atol=1e-4)
    np.testing.assert_allclose(model.predict_proba(picture(0, 9)), [[0.60024, 0.39976]], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dipa", [[0.2315, 0.06824, 0.70026], [0.37659, 0.47634, 0.14707]]),
        ("lora", [[0.07696, 0.03074, 0.8923], [0.2983, 0.63745, 0.06425]]),
    ],
)
def test_a_version_3_model(name, expected, tiny_backbone):
    classifier = FewShotClassifier.load(V3 / f"{name}.safetensors", backbone=tiny_backbone)
    probabilities = classifier.predict_proba([picture(label, 9, (50, 40)) for label in range(2)])
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


def test_a_version_4_model(tiny_backbone):
    classifier = FewShotClassifier.load(V4 / "plus.safetensors", backbone=tiny_backbone)
    probabilities = classifier.predict_proba([picture(label, 9, (50, 40)) for label in range(2)])
    expected = [[0.00059, 0.00023, 0.99918], [0.58991, 0.00035, 0.40974]]
    np.testing.assert_allclose(probabilities, expected, atol=1e-4)


@pytest.mark.weights
def test_a_run_whose_positions_were_not_antialiased_opens_and_is_not_extended(tmp_path):
    options = {"image_size": 112, "way": 3, "shot": 1, "query": 3, "steps": 2, "precision": "fp32"}
    folder = shutil.copytree(V4 / "run-112", tmp_path / "run")
    assert [score.correct for score in load_run(folder).scores] == [(0, 1, 1), (0, 2, 1)]
    with pytest.raises(InputError, match=r"weights is .*corrected since.*another --out"):
        evaluate(V1 / "store.h5", "protonet,wfrm", 3, folder, **options)


@pytest.mark.weights
def test_a_model_whose_positions_were_not_antialiased_predicts_as_it_did():
    probabilities = FewShotClassifier.load(V4 / "dinov2-112.safetensors").predict_proba(
        picture(0, 9)
    )
    np.testing.assert_allclose(probabilities, [[0.30158, 0.32383, 0.37459]], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("swin", [0.45826, 0.00509, 0.53665]), ("resnet", [0.85547, 0.04275, 0.10178])],
)
def test_a_version_5_model_on_a_backbone_of_transformers_or_timm(name, expected):
    classifier = FewShotClassifier.load(DATA / "v5" / f"{name}.safetensors")
    np.testing.assert_allclose(classifier.predict_proba(picture(0, 9)), [expected], atol=1e-4)


def test_a_version_5_model_that_is_calibrated_and_has_kept_its_images(tiny_backbone):
    classifier = FewShotClassifier.load(DATA / "v5/calibrated.safetensors", backbone=tiny_backbone)
    images = [picture(label, 9, (50, 40), noise=30) for label in (1, 2, 5)]
    assert classifier.predict(images).tolist() == ["cat", "élan", None]
    expected = [0.18812, 0.00345, 0.80844]
    np.testing.assert_allclose(classifier.predict_proba(images)[1], expected, atol=1e-4)
    np.testing.assert_allclose(classifier.score_samples(images), [1, 0.6967, 0], atol=1e-3)
    classifier.partial_fit(images[2:], ["fox"])
    assert classifier.predict(images).tolist() == ["cat", "élan", "fox"]


def test_a_stored_sweep_is_drawn_and_extended(tiny_backbone, tmp_path):
    assert render(load_run(V3 / "run"), "html").count("<img") == 4
    options = {"backbone": tiny_backbone, "image_size": 32, "precision": "fp32"}
    options |= {"steps": [1, 2, 3], "way": 3, "shot": 2, "query": 2}
    folder = shutil.copytree(V3 / "run", tmp_path / "run")
    earlier = {"dipa": replace(choose_method("dipa"), head=ProxyAnchor())}
    extended = evaluate(V1 / "store.h5", earlier, 3, folder, **options)
    repeated = evaluate(V1 / "store.h5", earlier, 3, **options)
    assert extended.manifest.methods == repeated.manifest.methods
    assert {s.key: s.correct for s in extended.scores} == {
        s.key: s.correct for s in repeated.scores
    }


@pytest.mark.parametrize(
    ("method", "difference"),
    [("dipa", "dipa head unit_features is false"), ("pmf@lr=0.01", "views flip is 0.0")],
)
def test_a_corrected_row_is_refused_and_others_are_added(
    method, difference, tiny_backbone, tmp_path
):
    options = {"backbone": tiny_backbone, "image_size": 32, "precision": "fp32", "seen": "sample"}
    options |= {"steps": 25, "way": 5, "shot": 2, "query": 4}
    folder = shutil.copytree(V4 / "run-rivals", tmp_path / "run")
    with pytest.raises(InputError, match=f"{difference}.*leave that out, or use another --out"):
        evaluate(V1 / "store.h5", method, 2, folder, **options)
    assert (folder / "run.json").read_bytes() == (V4 / "run-rivals/run.json").read_bytes()

    run = evaluate(V1 / "store.h5", "protonet", 1, folder, **options)
    stored = {s.method: sum(s.correct) for s in run.scores if s.method != "protonet"}
    assert (stored, len(run.scores)) == ({"dipa": 8, "pmf@lr=0.01": 4}, 3)
    assert "pmf@lr=0.01" in render(run)


def test_a_run_of_the_former_wfrm_plus_reports_and_is_not_extended(tiny_backbone, tmp_path):
    options = {"backbone": tiny_backbone, "image_size": 32, "precision": "fp32"}
    options |= {"steps": 2, "way": 3, "shot": 2, "query": 2}
    folder = shutil.copytree(DATA / "v5/plus-run", tmp_path / "run")
    with pytest.raises(InputError, match=r"wfrm-plus adapter.*LayerNorms.*corrected since"):
        evaluate(V1 / "store.h5", "wfrm-plus", 2, folder, **options)
    run = evaluate(V1 / "store.h5", "protonet", 1, folder, **options)
    assert [s.correct for s in run.scores if s.method == "wfrm-plus"] == [(1, 1, 1)]
    assert "wfrm-plus" in render(load_run(folder))


def test_a_version_6_run_opens_and_is_extended(tiny_backbone, tmp_path):
    options = {"backbone": tiny_backbone, "image_size": 32, "precision": "fp32"}
    options |= {"steps": 12, "way": 3, "shot": 2, "query": 2}
    folder = shutil.copytree(DATA / "v6/run", tmp_path / "run")
    stored = load_run(folder).scores
    assert [(score.method, score.accuracy) for score in stored] == [("deta", 50), ("pmf", 50)]
    extended = evaluate(V1 / "store.h5", "deta,pmf", 2, folder, **options).scores
    assert (len(extended), extended[::2]) == (4, stored)


def test_a_version_6_run_of_dg():
    (trial,) = load_run(DATA / "v6/dg-run").trials
    assert (trial.dataset, trial.correct, trial.total, trial.copies) == ("b", 4, 8, 1)


def test_a_stamped_run_extends_only_the_rows_that_have_not_been_corrected(tiny_backbone, tmp_path):
    options = {"backbone": tiny_backbone, "image_size": 32, "precision": "fp32"}
    options |= {"steps": 12, "way": 3, "shot": 2, "query": 2}
    folder = shutil.copytree(DATA / "v6/run-of-0.1.0", tmp_path / "run")
    for method, difference in (("deta", "divided_by_maximum is true"), ("pmf", "AllWeights")):
        with pytest.raises(InputError, match=f"{difference}.*corrected since"):
            evaluate(V1 / "store.h5", method, 2, folder, **options)
    rows = evaluate(V1 / "store.h5", "dipa", 2, folder, **options).summary()
    assert {row["method"]: row["episodes"] for row in rows} == {"deta": 1, "pmf": 1, "dipa": 2}
    assert [row["accuracy"] for row in rows[:2]] == [50, 50]

    evaluate(V1 / "store.h5", "deta", 1, tmp_path / "today", **options)
    shutil.copy(next((DATA / "v6/run-of-0.1.0").glob("*.jsonl")), tmp_path / "today")
    with pytest.raises(InputError, match="other settings"):
        load_run(tmp_path / "today")


@pytest.mark.parametrize(
    "manifest", sorted(DATA.glob("v*/*/run.json")), ids=lambda p: p.parent.name
)
def test_a_run_is_the_same_once_it_is_written_in_the_newest_format(manifest, tmp_path):
    folder = shutil.copytree(manifest.parent, tmp_path / "run")
    before = load_run(folder)
    before.manifest.write(folder)
    after = load_run(folder)
    assert json.loads((folder / "run.json").read_text())["format_version"] == FORMAT_VERSION
    assert (after.manifest, after.summary()) == (before.manifest, before.summary())


def test_stored_meta_trained_weights():
    encoder = ViTEncoder(load_backbone(V3 / "backbone.safetensors"), 8)
    features = encoder.encode(torch.from_numpy(np.array([picture(0, 9, (8, 8))])))
    np.testing.assert_allclose(features[0, :4], [-1.0578, 1.2146, 0.1629, 0.2922], atol=2e-4)
