import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy.stats import ttest_1samp
from sklearn.metrics.pairwise import cosine_similarity
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms import InterpolationMode, Resize

from fsl_wfrm import DivergenceError, InputError, evaluate
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.fewshot.evaluation.noise import mislabel
from fsl_wfrm.fewshot.finetune import Fitted
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.parts import choose_method
from fsl_wfrm.report.render import render
from fsl_wfrm.results import load_run
from tests.helpers import DEVICES, tiny_vit, write_classes


@pytest.fixture
def run(toy_store, tiny_backbone):
    defaults = {"stores": toy_store, "backbone": tiny_backbone, "image_size": 32, "steps": 3}
    defaults |= {"episodes": 3, "precision": "fp32", "device": "cpu"}
    return lambda **options: evaluate(**defaults | options)


def untimed(run):
    return [replace(score, seconds=0) for score in run.scores]


@pytest.fixture
def logits(monkeypatch):
    """Every episode's query logits, as they are made."""
    seen, original = [], Fitted.logits
    monkeypatch.setattr(Fitted, "logits", lambda *a: seen.append(original(*a)) or seen[-1])
    return seen


@pytest.mark.parametrize("device", DEVICES)
def test_protonet_equals_a_plain_calculation_with_timm(device, run, toy_store, tiny_backbone):
    model = tiny_vit(init_values=1.0)
    model.load_state_dict(load_file(tiny_backbone))
    with Store(toy_store) as store, torch.no_grad():
        pixels = np.stack([store.image(index) for index in range(len(store))]) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        features = model(torch.tensor(pixels).float().permute(0, 3, 1, 2)).numpy()
        episodes = list(map(Sampler(store).episode, range(12)))
    expected = {}
    for episode in episodes:
        support = np.split(features[list(episode.support_images)], np.cumsum(episode.shots)[:-1])
        prototypes = [rows.mean(axis=0) for rows in support]
        guesses = cosine_similarity(features[list(episode.query_images)], prototypes).argmax(axis=1)
        expected[episode.index] = 100 * np.mean(guesses == episode.query_labels)
    ours = run(methods="protonet", episodes=12, device=device).accuracies("toy", "protonet")
    assert ours == pytest.approx(expected)
    assert len(set(ours.values())) > 3


@pytest.mark.parametrize("method", ["protonet", "ett", "fgsm-f", "wfrm"])
def test_an_episode_does_not_depend_on_what_came_before(method, run, logits, tmp_path):
    names = [name for name in ("protonet", "ett", "fgsm-f", "wfrm") if name != method]
    run(methods=[*names, method], episodes=3)
    after_others = logits[-1]

    run(methods=method, episodes=2, out=tmp_path)
    logits.clear()
    run(methods=method, episodes=3, out=tmp_path)
    (alone,) = logits
    # A frozen feature may come from a batch of another size, which can change its last bits.
    torch.testing.assert_close(alone, after_others, rtol=0, atol=1e-5 * (method == "protonet"))


@pytest.fixture
def embedded(monkeypatch):
    counts, original = [], ViTEncoder.embed
    monkeypatch.setattr(ViTEncoder, "embed", lambda *a: counts.append(len(a[1])) or original(*a))
    return counts


def test_frozen_methods_encode_each_image_once_a_run(run, toy_store, embedded):
    run(methods="protonet", episodes=40)
    with Store(toy_store) as store:
        assert sum(embedded) == len(store)


def test_support_tokens_are_not_computed_at_each_step(run, embedded):
    run(methods="wfrm", episodes=1, way=3, shot=4, query=1, steps=9)
    assert embedded == [12, 12, 12, 3]  # For the first prefix, the steps, and the readout.


def test_each_score_is_on_disk_as_it_ends_and_a_rerun_finishes_the_rest(run, tmp_path):
    def interrupt(progress):
        if progress.note.endswith("episode 2/3, wfrm"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=interrupt)
    interrupted = load_run(tmp_path)
    assert len(interrupted.scores) == 7
    assert "wfrm on toy has 1 of its 3 episodes, and lacks 1, 2." in interrupted.unfinished()

    resumed = run(out=tmp_path)
    assert untimed(resumed) == untimed(load_run(tmp_path)) == untimed(run())
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("*.jsonl")) == 12


def test_progress_ends_at_its_total(run):
    reports = []
    run(progress=reports.append)
    done = [report.done for report in reports]
    assert done == sorted(done)
    assert done[-1] == reports[-1].total > 0


def test_progress_weighs_methods_by_their_arithmetic(run, tmp_path):
    """Deep enough that the last block's saving does not count for much."""
    backbone, per_unit = tmp_path / "deep.safetensors", {}
    save_file(tiny_vit(depth=12).state_dict(), backbone, metadata={"num_heads": "2"})
    for method in ("protonet", "wfrm", "wfrm-plus", "pmf"):
        reports, sizes = [], {"episodes": 1, "way": 2, "shot": 3, "query": 9}
        with FlopCounterMode(display=False) as counter:
            run(methods=method, backbone=backbone, steps=2, progress=reports.append, **sizes)
        assert reports[-1].done == reports[-1].total
        per_unit[method] = counter.get_total_flops() / reports[-1].total
    assert per_unit == pytest.approx(dict.fromkeys(per_unit, per_unit["protonet"]), rel=0.15)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed is 0 in one and 1 in the other"),
        ({"way": 3}, "way"),
        ({"image_sampling": "buffer"}, "image_sampling"),
        ({"image_size": 16}, "image_size"),
        ({"rho": 2}, "wfrm perturbation rho"),
        ({"lr": 0.1}, "ett schedule lr"),
        ({"precision": "bf16"}, "precision"),
    ],
)
def test_a_run_is_never_mixed_with_other_settings(change, named, run, tmp_path):
    run(out=tmp_path, episodes=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match=named):
        run(out=tmp_path, **change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_several_stores_need_different_names_and_unchanged_data(run, toy_store, tmp_path):
    images = write_classes(tmp_path / "images", dict.fromkeys("abcde", 4))
    other, impostor = (convert(images, tmp_path / name) for name in ("other.h5", "toy.h5"))
    both = run(stores=[other, toy_store], methods="protonet", out=tmp_path / "run")
    assert both.accuracies("toy", "protonet") == run().accuracies("toy", "protonet")
    with pytest.raises(InputError, match="toy fingerprint"):
        run(stores=impostor, out=tmp_path / "run")
    with pytest.raises(InputError, match='both named "toy"'):
        run(stores=[toy_store, shutil.copy(toy_store, tmp_path / "copy.h5")])


def test_divergence_is_an_error_and_never_a_score(run, tmp_path):
    with pytest.raises(DivergenceError, match=r'ett failed on episode 0 of "toy".*Lower --lr'):
        run(methods="protonet,ett", lr=1e30, out=tmp_path)
    assert [score.method for score in load_run(tmp_path).scores] == ["protonet"]
    assert untimed(run(methods="protonet,ett", out=tmp_path)) == untimed(
        run(methods="protonet,ett")
    )


def test_images_are_resized_whole(run, tmp_path):
    """Only a corner tells these classes apart, and a crop would lose it."""
    for label, colour in enumerate(("red", "blue")):
        image = Image.new("RGB", (200, 40))
        image.paste(colour, (0, 0, 10, 40))
        (tmp_path / "d" / str(label)).mkdir(parents=True)
        for name in ("a.png", "b.png"):
            image.save(tmp_path / "d" / str(label) / name)
    store = convert(tmp_path / "d", tmp_path / "s.h5")
    assert run(stores=store, methods="protonet", way=2).summary()[0]["accuracy"] == 100


def test_the_callers_modes_change_nothing(run, logits):
    run(episodes=1)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        run(episodes=1)
    torch.testing.assert_close(logits[4:], logits[:4], rtol=0, atol=0)


def test_other_weights_are_refused(run, tmp_path):
    run(out=tmp_path / "run", episodes=1)
    save_file(tiny_vit(seed=1).state_dict(), tmp_path / "b.safetensors", {"num_heads": "2"})
    with pytest.raises(InputError, match="weights is"):
        run(out=tmp_path / "run", backbone=tmp_path / "b.safetensors")


@pytest.mark.parametrize("resize", ["bicubic", "bilinear"])
def test_images_are_enlarged_as_torchvision_enlarges_them(resize, run, toy_store, monkeypatch):
    seen, encode = [], FrozenPass.encode
    monkeypatch.setattr(FrozenPass, "encode", lambda own, x: seen.append(x) or encode(own, x))
    run(methods="protonet", episodes=1, image_size=48, resize=resize)
    enlarge = Resize((48, 48), InterpolationMode(resize))
    with Store(toy_store) as store:
        episode = Sampler(store).episode(0)
        images = [enlarge(store.image(i)) for i in episode.support_images + episode.query_images]
    np.testing.assert_array_equal(seen, [images])


def test_a_run_records_its_resizing_and_takes_no_other(cli, toy_store, tiny_backbone, tmp_path):
    command = ["evaluate", toy_store, "--out", tmp_path / "run", "--backbone", tiny_backbone]
    command += ["--method", "protonet", "--episodes", "1", "--image-size", "48"]
    cli(*command, "--resize", "bilinear")
    assert load_run(tmp_path / "run").manifest.settings["resize"] == "bilinear"
    assert "with bilinear resizing" in cli("report", tmp_path / "run", "--format", "latex").out
    cli(*command).assert_refused('resize is "bilinear" in one')
    cli(*command, "--resize", "nearest").assert_refused("bicubic, bilinear")
    cli(*command, "--resize", "bilinear", "--paper").assert_refused("Leave out --resize")


def test_the_paper_preset_sets_rates_pixels_and_sampling_together(run, logits, tmp_path, caplog):
    images = write_classes(tmp_path / "images", dict.fromkeys("abcde", 6))
    names = {"omniglot": 5e-4, "traffic_sign": 5e-3, "dtd": 1e-3}
    stores = [convert(images, tmp_path / f"{name}.h5") for name in names]
    options = {"methods": "wfrm", "episodes": 1, "paper": True}
    settings = run(stores=stores, **options).manifest.settings
    assert (settings["image_sampling"], settings["resize"]) == ("buffer", "paper")
    assert "saw ImageNet's test classes" in caplog.text
    for rate in names.values():
        run(stores=stores[0], lr=rate, **options)
    torch.testing.assert_close(logits[:3], logits[3:], rtol=0, atol=0)
    run(stores=stores[0], lr=5e-4, image_sampling="buffer", **options | {"paper": False})
    assert not torch.allclose(logits[0], logits[-1], atol=1e-3)


def test_the_paper_preset_asks_for_dino_and_knows_a_training_checkpoint(
    run, tmp_path, caplog, monkeypatch
):
    model = tiny_vit(embed_dim=384, patch_size=16, depth=1)
    student = {f"module.backbone.{key}": value for key, value in model.state_dict().items()}
    torch.save({"student": student}, tmp_path / "checkpoint.pth")
    asked = []
    monkeypatch.setattr(
        "fsl_wfrm.fewshot.evaluation.evaluate.load_backbone",
        lambda name, _: asked.append(name) or load_backbone(tmp_path / "checkpoint.pth"),
    )
    result = run(paper=True, backbone=None, methods="protonet")
    assert asked == ["dino-vits16"]
    assert result.manifest.launches[0]["authors_checkpoint"]
    assert "saw ImageNet" not in caplog.text


def test_disjoint_episodes_run_out_and_get_students_interval(run, caplog):
    result = run(methods="protonet", episodes=600, way=3, shot=2, query=3, disjoint=True)
    (row,), values = result.summary(), list(result.accuracies("toy", "protonet").values())
    assert f"only {row['episodes']} disjoint episodes" in caplog.text
    assert not result.unfinished()
    low, high = ttest_1samp(values, 0).confidence_interval()
    assert row["ci95"] == pytest.approx((high - low) / 2)
    assert row["ci95"] > 0


@pytest.mark.parametrize("first", [0, 1])
def test_shards_in_separate_folders_merge_into_the_whole_run(first, run, tmp_path):
    options = {"methods": "protonet,wfrm", "episodes": 5, "image_sampling": "buffer"}
    folders = [tmp_path / str(index) for index in range(first, first + 3)]
    for folder in folders:
        run(out=folder, shard=f"{folder.name}/3", **options)
    assert len(load_run(*folders[1:]).unfinished()) == 2
    assert untimed(load_run(*folders)) == untimed(run(**options))


def test_the_same_evaluation_started_twice_does_its_work_once(run, tmp_path, caplog):
    second = []

    def start_another(_):
        if not second:
            second.append(pool.submit(run, methods="protonet", out=tmp_path))
            while "The same work is under way" not in caplog.text:
                assert not wait(second, timeout=0.01).done

    with ThreadPoolExecutor(1) as pool:
        first = run(methods="protonet", out=tmp_path, progress=start_another)
    assert second[0].result().scores == first.scores
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("*.jsonl")) == 3


@pytest.mark.parametrize("seed", range(30))
def test_label_noise_changes_its_share_and_leaves_each_class_an_image(seed):
    random = np.random.RandomState(seed)
    labels = np.repeat(np.arange(way := random.randint(2, 9)), random.randint(1, 12, way))
    low, high = sorted(random.uniform(0, 1, 2))
    few, many = (np.array(mislabel(labels, share, 2**50 + seed)) for share in (low, high))
    for share, noisy in ((low, few), (high, many)):
        assert abs((noisy != labels).sum() - min(share * len(labels), len(labels) - way)) < 1
        assert set(labels[noisy == labels]) == set(noisy) == set(range(way))
    assert np.array_equal(few[few != labels], many[few != labels])
    assert mislabel(labels, 0, seed) == tuple(labels)


def test_label_noise_is_exact_on_average_and_favours_no_image_or_class():
    labels = np.repeat(np.arange(5), 5)
    noisy = np.array([mislabel(labels, 0.3, seed) for seed in range(2000)])
    assert (noisy != labels).mean() == pytest.approx(0.3, abs=0.002)
    assert (noisy != labels).mean(axis=0) == pytest.approx(0.3, abs=0.04)
    assert np.bincount(noisy[:, :5].ravel())[1:] / 10_000 == pytest.approx(0.075, abs=0.01)


def test_label_noise_is_seeded_recorded_and_shared_by_the_methods(run, tmp_path):
    easy = write_classes(tmp_path / "easy", dict.fromkeys("abcd", 8), noise=10)
    options = {"stores": easy, "methods": "protonet,url@steps=0", "way": 4, "shot": 4}
    options["episodes"] = 6
    clean, noisy = run(**options), run(**options, label_noise=0.5, out=tmp_path / "run")
    correct = [score.correct for score in noisy.scores]
    assert correct[:6] == correct[6:]
    assert noisy.summary()[0]["accuracy"] < clean.summary()[0]["accuracy"] - 10
    shard = run(**options, label_noise=0.5, shard="1/2")
    assert {score.key: score.correct for score in shard.scores} == {
        score.key: score.correct for score in noisy.scores if score.index % 2
    }
    assert "50 in 100 support labels wrong" in render(noisy)
    assert "50 in 100 support labels wrong" in render(noisy, "html")
    assert "label_noise" not in clean.manifest.settings
    with pytest.raises(InputError, match="label_noise is"):
        run(**options, out=tmp_path / "run")


def test_the_report_gives_the_share_of_labels_that_small_classes_allowed(run, tmp_path):
    small = write_classes(tmp_path, dict.fromkeys("abcdef", 4))
    noisy, wrong = run(stores=small, methods="protonet", episodes=20, label_noise=0.9), []
    for score in noisy.scores:
        labels = np.repeat(range(len(score.shots)), score.shots)
        wrong += list(labels != mislabel(labels, 0.9, seed=0))
    assert f"0.9 made about {100 * np.mean(wrong):.0f} in 100" in render(noisy)
    assert np.mean(wrong) < 0.5


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"label_noise": 30}, "--label-noise"),
        ({"label_noise": float("nan")}, "--label-noise"),
        ({"label_noise": 0.6, "shot": 2}, "at most 0.5"),
        ({"label_noise": 0.1, "protocol": "5-way-1-shot"}, "at most 0,"),
    ],
)
def test_label_noise_that_cannot_be_made_is_refused(run, options, phrase):
    with pytest.raises(InputError, match=phrase):
        run(**options)


def test_a_seen_dataset_gets_the_authors_gentler_settings(run, logits, tmp_path, caplog):
    write_classes(tmp_path / "ilsvrc_2012", dict.fromkeys("abc", 4))
    options = {"stores": tmp_path / "ilsvrc_2012", "way": 3, "shot": 2, "episodes": 1}
    seen = run(**options, methods="url,url@lr=0.1,url@lr=1").manifest.methods
    run(**options, methods="url", seen="none")
    default, gentle, strong, unseen = logits
    assert torch.equal(default, gentle)
    assert torch.equal(unseen, strong)
    assert not torch.allclose(gentle, strong)
    assert seen["url"]["seen"]["schedule"]["lr"] == 0.1
    assert "seen" not in seen["url@lr=1"]
    assert [choose_method("dipa", seen=seen).adapter.blocks for seen in (True, False)] == [7, 9]

    run(**options, methods="url", seen="imagenet")
    assert "--seen names imagenet, but the datasets are ilsvrc_2012" in caplog.text
