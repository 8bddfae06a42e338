import copy
import shutil
from collections import Counter
from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from scipy import stats
from timm.scheduler import CosineLRScheduler
from torchvision import transforms

from fsl_wfrm import DivergenceError, InputError, evaluate, metatrain
from fsl_wfrm.backbones import load_backbone
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.episodes import Sampler, Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.evaluation.episodes import pixels_of
from fsl_wfrm.fewshot.metatraining.recipes import META_RECIPES
from fsl_wfrm.fewshot.metatraining.sources import Sources
from fsl_wfrm.fewshot.metatraining.trainer import MetaTrainer
from fsl_wfrm.fewshot.methods.method import METHODS
from tests.helpers import DATA, DEVICES, picture, save_timm_folder

SAMPLING = {"way": 4, "shot": 2, "query": 3, "image_size": 32, "precision": "fp32"}


def write_store(root, name, splits, first_label=0):
    for label, split in enumerate(splits, first_label):
        (folder := root / "images" / split / str(label)).mkdir(parents=True)
        for index in range(8):
            picture(label, index, noise=70).save(folder / f"{index}.png")
    return convert(root / "images", root / f"{name}.h5")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    splits = ["train"] * 30 + ["val"] * 6 + ["test"] * 6
    return write_store(tmp_path_factory.mktemp("splits"), "splits", splits)


@pytest.fixture(scope="module")
def small_store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("small"), "small", ["train", "val"] * 5, 100)


@pytest.fixture
def train(store, tiny_backbone, tmp_path):
    defaults = {"store": store, "out": tmp_path / "w.safetensors", "backbone": tiny_backbone}
    defaults |= {"episodes": 12, "lr": 3e-3, "validate_every": 5, "validation_episodes": 8}
    return lambda **options: metatrain(**defaults | SAMPLING | {"device": "cpu"} | options)


@pytest.mark.parametrize("head", ["protonet", "protonet-euclidean"])
def test_steps_equal_a_plain_protonets_on_timm(head, store, tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    encoder = ViTEncoder(backbone, 32, dtype=torch.float64)
    ours = MetaTrainer(backbone, encoder, METHODS[head], META_RECIPES["plain"], None)
    model = copy.deepcopy(backbone.model).double().requires_grad_()
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
    with Store(store) as data:
        for episode in map(Sampler(data, split="train", way=3, shot=2, query=4).episode, range(4)):
            pixels = pixels_of(data, episode.support_images + episode.query_images, 32)
            support, queries = model(encoder.normalise(pixels)).split([6, 12])
            means = support.view(3, 2, -1).mean(dim=1)
            logits = -(torch.cdist(queries, means) ** 2)
            if head == "protonet":
                logits = 10 * F.cosine_similarity(queries[:, None], means, dim=2)
            optimiser.zero_grad()
            (loss := F.cross_entropy(logits, torch.arange(12) // 4)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimiser.step()
            assert ours.step(episode, pixels, 1e-3) == pytest.approx(loss.item(), rel=1e-6)


def test_pmf_steps_equal_sgd_by_hand_on_timm_even_in_chunks(store, tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    encoder = ViTEncoder(backbone, 32, dtype=torch.float64)
    ours = MetaTrainer(backbone, encoder, METHODS["protonet"], META_RECIPES["pmf"], None)
    ours.chunking = Chunking(size=5, held=5)
    model = copy.deepcopy(backbone.model).double().requires_grad_()
    scale = torch.tensor(10.0, dtype=torch.float64, requires_grad=True)
    tensors = [*model.parameters(), scale]
    velocities = [torch.zeros_like(tensor) for tensor in tensors]
    with Store(store) as data:
        sampler = Sampler(data, split="train", way=3, shot=2, query=4)
        for episode, lr in zip(map(sampler.episode, range(3)), (0.01, 0.03, 0.02), strict=True):
            pixels = pixels_of(data, episode.support_images + episode.query_images, 32)
            support, queries = model(encoder.normalise(pixels)).split([6, 12])
            cosines = F.cosine_similarity(queries[:, None], support.view(3, 2, -1).mean(1), dim=2)
            loss = F.cross_entropy(scale * cosines, torch.arange(12) // 4)
            gradients = torch.autograd.grad(loss, tensors)
            assert torch.nn.utils.get_total_norm(gradients) > 1  # So clipping would show.
            for tensor, velocity, gradient in zip(tensors, velocities, gradients, strict=True):
                tensor.data -= lr * velocity.mul_(0.9).add_(gradient)
            assert ours.step(episode, pixels, lr) == pytest.approx(loss.item(), rel=1e-9)
    assert ours.scale.item() - 10 == pytest.approx(scale.item() - 10, rel=1e-6)
    torch.testing.assert_close(ours.adapter().edits, dict(model.named_parameters()))


def test_pmfs_rate_is_timms_cosine_schedule():
    pmf = META_RECIPES["pmf"]
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=5e-5 / 8)
    theirs = CosineLRScheduler(optimiser, 100, lr_min=1e-6, warmup_t=5, warmup_lr_init=1e-6)
    for epoch in range(100):
        theirs.step(epoch)
        expected = optimiser.param_groups[0]["lr"]
        assert pmf.rate(pmf.lr, 2000 * epoch, 200_000) == pytest.approx(expected, rel=1e-9)
    assert pmf.rate(pmf.lr, 5000, 20_000) == pytest.approx((1e-6 + 6.25e-6) / 2)  # Still rising.
    assert max(pmf.rate(1e-8, step, 50) for step in range(50)) == 1e-8


def test_pmfs_views_are_distributed_as_torchvisions():
    ramp = np.linspace(20, 160, 32)
    channels = np.broadcast_arrays(ramp[None], ramp[:, None], 60)
    image = Image.fromarray(np.stack(channels, axis=2).astype(np.uint8))
    reference = transforms.Compose(
        [
            transforms.RandomResizedCrop(8),
            transforms.ColorJitter(0.4, 0.4, 0.4),
            transforms.RandomHorizontalFlip(),
        ]
    )

    def describe(view):
        view = np.asarray(view, float)
        across, down = view[:, -1] - view[:, 0], view[-1] - view[0]
        return [*view.mean(axis=(0, 1)), *across.mean(axis=0), *down.mean(axis=0)]

    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    ours = [describe(META_RECIPES["pmf"].augmentation(image, 8, rng)) for _ in range(500)]
    theirs = [describe(reference(image)) for _ in range(500)]
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001


@pytest.mark.parametrize(("recipe", "augmented"), [("plain", False), ("pmf", True)])
def test_a_recipes_views_and_rates_reach_the_step(recipe, augmented, train, store, monkeypatch):
    seen, step = [], MetaTrainer.step
    monkeypatch.setattr(MetaTrainer, "step", lambda t, *a: seen.append(a) or step(t, *a))
    train(recipe=recipe, episodes=3, lr=None, validation_episodes=1)
    rates = {"plain": [2e-5, 1.5e-5, 0.5e-5], "pmf": [1e-6, 1.000525e-6, 1.00105e-6]}
    assert [lr for *_, lr in seen] == pytest.approx(rates[recipe])
    with Store(store) as data:
        sampler = Sampler(data, split="train", way=4, shot=2, query=3)
        for index, (episode, pixels, _) in enumerate(seen):
            assert episode == sampler.episode(index)
            clean = pixels_of(data, episode.support_images + episode.query_images, 32)
            assert (pixels != clean).flatten(1).any(dim=1).tolist() == [augmented] * 20


def test_sources_are_drawn_equally_whatever_their_size_or_order(store, small_store):
    sampling = {"way": 2, "shot": 1, "query": 1, "seed": 2**70}
    with Store(store) as large, Store(small_store) as small:

        def drawn(*stores, **options):
            sources = Sources(stores, sampling | options)
            return [sources.load(step, 2, None)[0] for step in range(200)]

        def from_small(episodes):
            names = {entry.name for entry in small.spec.classes}
            return [set(episode.classes) <= names for episode in episodes]

        episodes = drawn(large, small)
        assert episodes == drawn(small, large)
        assert 75 < Counter(from_small(episodes))[True] < 125
        assert from_small(episodes) != from_small(drawn(large, small, seed=1))


@pytest.mark.parametrize("device", DEVICES)
def test_several_sources_are_validated_by_their_mean(train, store, small_store, device):
    result = train(store=[store, small_store], recipe="pmf", episodes=4, device=device)
    options = SAMPLING | {"backbone": result.path, "split": "val", "device": device}
    each = [
        evaluate(path, "protonet", 8, **options).summary()[0]["accuracy"]
        for path in (store, small_store)
    ]
    assert each[0] != each[1]
    assert result.validations[result.selected] == pytest.approx(np.mean(each))


def test_the_rate_rises_for_a_tenth_and_then_falls():
    rate_share = partial(META_RECIPES["plain"].rate, 1)
    shares = [rate_share(step, 100) for step in range(100)]
    assert shares[:10] == pytest.approx(np.arange(1, 11) / 10)
    assert shares[9:] == sorted(shares[9:], reverse=True)
    assert (0 < shares[-1] < 0.001, rate_share(0, 1)) == (True, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_it_improves_unseen_classes_and_keeps_the_best_weights(train, store, tiny_backbone, device):
    result = train(episodes=150, validate_every=40, device=device)
    assert list(result.validations) == [0, 40, 80, 120, 150]

    def accuracy(backbone, split, count):
        options = SAMPLING | {"backbone": backbone, "split": split, "device": device}
        return evaluate(store, "protonet", count, **options).summary()[0]["accuracy"]

    assert accuracy(result.path, "val", 8) == pytest.approx(max(result.validations.values()))
    assert accuracy(result.path, "test", 30) > accuracy(tiny_backbone, "test", 30) + 5


def test_training_reads_no_test_image_and_learns_from_no_validation_image(
    train, store, monkeypatch
):
    read, learned, image, step = set(), set(), Store.image, MetaTrainer.step
    monkeypatch.setattr(Store, "image", lambda s, i: read.add(i) or image(s, i))
    monkeypatch.setattr(
        MetaTrainer, "step", lambda t, e, *a: learned.update(e.classes) or step(t, e, *a)
    )
    train()
    with Store(store) as data:
        splits = [entry.split for entry in data.spec.classes for _ in range(entry.size)]
        assert {splits[index] for index in read} == {"train", "val"}
        assert {entry.split for entry in data.spec.classes if entry.name in learned} == {"train"}


def test_an_interrupted_training_resumes_exactly(train, tmp_path, monkeypatch):
    monkeypatch.setattr(
        import_module("fsl_wfrm.fewshot.metatraining.metatrain"), "CHECKPOINT_SECONDS", 0
    )
    train = partial(train, episodes=40, validate_every=6)
    whole = train(out=tmp_path / "whole.safetensors")

    def interrupt(progress):
        if progress.done == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(progress=interrupt)
    with pytest.raises(InputError, match=r"checkpoint was made differently.*lr is 0.003"):
        train(lr=1e-3)
    steps = []
    resumed = train(progress=steps.append)
    assert (len(steps), resumed.validations, resumed.selected > 7) == (33, whole.validations, True)
    assert load_backbone(resumed.path).fingerprint() == load_backbone(whole.path).fingerprint()
    assert not list(tmp_path.glob("*.checkpoint"))


@pytest.mark.parametrize("device", DEVICES)
def test_pmf_resumes_with_its_momentum_scale_sources_and_views(
    train, store, small_store, tmp_path, monkeypatch, device
):
    monkeypatch.setattr(
        import_module("fsl_wfrm.fewshot.metatraining.metatrain"), "CHECKPOINT_SECONDS", 0
    )
    trainers, step = [], MetaTrainer.step
    monkeypatch.setattr(MetaTrainer, "step", lambda t, *a: trainers.append(t) or step(t, *a))
    train = partial(train, recipe="pmf", episodes=7, validation_episodes=1, device=device)

    def interrupt(progress):
        if progress.done == 3:
            raise KeyboardInterrupt

    train(store=[store, small_store], out=tmp_path / "whole.safetensors")
    with pytest.raises(KeyboardInterrupt):
        train(store=[store, small_store], progress=interrupt)
    train(store=[small_store, store])
    assert list(Counter(trainers).values()) == [7, 3, 4]
    exactly = {"atol": 0, "rtol": 0} if device == "cpu" else {}
    torch.testing.assert_close(trainers[-1].parameters, trainers[0].parameters, **exactly)
    assert trainers[0].scale != 10


def test_a_training_that_an_earlier_release_began_ends_as_it_did_there(tmp_path):
    folder = shutil.copytree(DATA / "v3/metatraining", tmp_path / "copy")
    options = {"episodes": 12, "lr": 3e-3, "validate_every": 3, "validation_episodes": 4}
    options |= {"way": 3, "shot": 2, "query": 2, "seed": 3, "image_size": 8, "device": "cpu"}
    train = partial(
        metatrain, folder / "splits.zip", backbone=DATA / "v3/backbone.safetensors", **options
    )
    with pytest.raises(InputError, match='recipe is "plain" in one and "pmf"'):
        train(folder / "w.safetensors", recipe="pmf")
    steps = []

    def count(progress):
        steps.append(progress.task == "meta-training")

    resumed = train(folder / "w.safetensors", progress=count)
    whole = train(folder / "whole.safetensors", progress=count)
    assert (sum(steps), resumed.validations, whole.selected > 4) == (8, whole.validations, True)
    ours, theirs = load_file(resumed.path), load_file(whole.path)
    # The keys' bias has no true gradient, and Adam makes whole steps of its rounding errors.
    names = [name for name in theirs if not name.endswith("qkv.bias")]
    torch.testing.assert_close(*([w[n] for n in names] for w in (ours, theirs)), atol=1e-4, rtol=0)


def test_another_programs_checkpoint_is_left_alone(train, tmp_path):
    torch.save({"state_dict": {}}, theirs := tmp_path / "w.safetensors.checkpoint")
    with pytest.raises(InputError, match="is not a checkpoint"):
        train()
    assert torch.load(theirs) == {"state_dict": {}}


def test_a_twin_launch_is_refused(train, tmp_path):
    refusals = []

    def launch_twin(progress):
        with pytest.raises(InputError, match="is writing") as refusal:
            train()
        refusals.append(refusal)

    assert [train(episodes=1, progress=launch_twin).path] == list(tmp_path.iterdir())
    assert refusals


def test_finished_weights_are_replaced_only_on_request(train):
    first, steps = train(), []
    content = first.path.read_bytes()
    assert (train(progress=steps.append, overwrite=True), train(), steps) == (first, first, [])
    with pytest.raises(InputError, match="--overwrite"):
        train(episodes=3)
    with pytest.raises(DivergenceError, match="not finite"):
        train(lr=1e30, overwrite=True)
    assert first.path.read_bytes() == content
    assert list(train(episodes=3, overwrite=True).validations) == [0, 3]


def test_weights_that_never_improve_stay_as_they_were(train, tmp_path, caplog):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 3}
    save_timm_folder(tmp_path / "clip", "vit_base_patch16_clip_quickgelu_224", **sizes)
    result = train(backbone=tmp_path / "clip", lr=1e-12)
    before, after = load_backbone(tmp_path / "clip"), load_backbone(result.path)
    assert (result.selected, after.conventions) == (0, before.conventions)
    assert "never beat" in caplog.text
    pixels = torch.from_numpy(np.array([picture(0, 0)]))
    assert torch.equal(ViTEncoder(before, 32).encode(pixels), ViTEncoder(after, 32).encode(pixels))


def test_damaged_weights_are_refused(train):
    path = train().path
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="checksum"):
        load_backbone(path)


def test_the_command_with_several_sources(cli, store, small_store, tiny_backbone, tmp_path):
    def run(*arguments):
        fixed = ("--backbone", tiny_backbone, "--image-size", 32, "--validation-episodes", 1)
        return cli("metatrain", *arguments, "--out", tmp_path / "w", "--episodes", 2, *fixed)

    run(store, store.parent / "images").assert_refused("hold the same data")
    run(store, "--recipe", "pfm").assert_refused("plain, pmf")
    run(store, "--recipe", "pmf", "--head", "euclidean").assert_refused("Leave out --head")
    with pytest.raises(InputError, match="at least one store"):
        metatrain([], tmp_path / "w")
    assert not list(tmp_path.iterdir())
    first = run(store, small_store, "--recipe", "pmf")
    assert first.out.count("selected") == 1
    assert run(small_store, store, "--recipe", "pmf").out == first.out
    run(store, "--recipe", "pmf").assert_refused("data is", "--overwrite")
    assert all(fact in cli("info", tmp_path / "w").out for fact in ("small, splits", "6.25e-06"))


def test_the_command(cli, store, toy_store, tiny_backbone, tmp_path):
    def run(data, out, *flags):
        fixed = ("--backbone", tiny_backbone, "--image-size", 32, "--validation-episodes", 2)
        return cli("metatrain", data, "--out", tmp_path / out, "--episodes", 2, *fixed, *flags)

    assert run(store, "w", "--head", "euclidean").out.count("selected") == 1
    assert "euclidean" in cli("info", tmp_path / "w").out
    run(toy_store, "x").assert_refused('no "train" split')
    run(store, "x", "--head", "linear").assert_refused("cosine, euclidean")
    run(store, "x", "--validate-every", 0).assert_refused("--validate-every")
    shutil.copy(tiny_backbone, tmp_path / "theirs")
    run(store, "theirs", "--overwrite").assert_refused("is not a backbone")
