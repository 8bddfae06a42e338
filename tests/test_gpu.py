"""What the GPU path promises beyond the CPU's results."""

from dataclasses import replace

import pytest
import torch

from fsl_wfrm import InputError, evaluate, metatrain
from fsl_wfrm.backbones import load_backbone, make_encoder
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.dg.algorithms.erm import ERM
from fsl_wfrm.dg.configurations import Configuration
from fsl_wfrm.dg.network.objective import Objective
from fsl_wfrm.dg.network.schedule import Schedule
from fsl_wfrm.errors import is_out_of_memory
from fsl_wfrm.fewshot import finetune
from fsl_wfrm.fewshot.finetune import Tuner, fine_tune
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.images.decoding import decode, squash
from fsl_wfrm.risk import WFRM
from fsl_wfrm.runtime import devices
from fsl_wfrm.runtime.devices import choose_device, own_modes
from tests.dg.helpers import toy_trainer
from tests.helpers import DEVICES, VIT_METHODS
from tests.simgpu import gpu, never_waiting

IMAGES = torch.randn(9, 3, 32, 32, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(9) % 3
EPISODES = {"way": 3, "shot": 2, "query": 2, "image_size": 32, "steps": 2}
SMALL = {"ddaig": {"channels": 2, "warm_up_epochs": 0}, "feature-critic-flat": {"hidden": 4}}


def trainer(algorithm, device, dtype=torch.float32):
    schedule = Schedule(lr=0.05, batch_size=12, steps=6, validate_every=6)
    configuration = Configuration(algorithm, Objective(WFRM(0.3)), schedule)
    return toy_trainer(configuration, device=choose_device(device), dtype=dtype)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_dg_step_never_waits_and_needs_no_float64(name, monkeypatch):
    monkeypatch.setattr(gpu, "has_float64", False)
    own = trainer(replace(ALGORITHMS[name], **SMALL.get(name, {})), "cuda")
    own.step(0, *own.batches.draw(0))
    with never_waiting():
        own.step(1, *own.batches.draw(1))


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["wfrm", "wfrm-plus", "lora"])
def test_a_few_shot_step_never_waits(method, tiny_backbone):
    encoder = make_encoder(load_backbone(tiny_backbone), 32, choose_device("cuda"))
    tuner = Tuner(encoder, METHODS[method], IMAGES, LABELS, seed=0)
    tuner.step()
    with never_waiting():
        tuner.step()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["erm", "sam", "crossgrad", "feature-critic"])
def test_dg_in_float16_follows_float32(name, device):
    exact, half = (
        trainer(ALGORITHMS[name], device, dtype).run().history
        for dtype in (torch.float32, torch.float16)
    )
    torch.testing.assert_close(half, exact, rtol=0.01, atol=0)
    if device == "cpu":  # A GPU's float32 sums differ from run to run.
        assert torch.equal(half, exact) == ALGORITHMS[name].second_order


@pytest.mark.parametrize("device", DEVICES)
def test_a_dg_network_in_float16_keeps_a_tiny_gradient(device):
    def gradient(dtype):
        network = trainer(ERM(), device, dtype).network
        features = network(IMAGES[..., :16, :16].sigmoid().to(device))
        return torch.autograd.grad(1e-9 * features.sum(), next(network.parameters()))[0]

    exact, half = gradient(torch.float32), gradient(torch.float16)
    assert 0 < (half - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "backbone"),
    [("wfrm", None), ("full", None), ("lora", None), ("full", "test_resnet")],
)
def test_an_encoder_in_float16_keeps_a_tiny_gradient(method, backbone, device, tiny_backbone):
    weights = load_backbone(backbone or tiny_backbone, 32, weights=backbone and "random")

    def gradient(dtype):
        encoder = make_encoder(weights, 32, choose_device(device), dtype)
        adapter = Tuner(encoder, METHODS[method], IMAGES, LABELS, seed=0).adapter
        (1e-9 * encoder.encode(IMAGES, adapter())[:, ::2].sum()).backward()
        return torch.cat([p.grad.flatten() for p in adapter.parameters() if p.grad is not None])

    exact, half = gradient(torch.float32), gradient(torch.float16)
    assert 0 < (half - exact).norm() < 0.05 * exact.norm()


@pytest.mark.cuda
@pytest.mark.weights
def test_float16_follows_the_loss_curve_of_float32_on_dino(flowers):
    paths = [path for own in flowers.values() for path in own[:2]]
    images = torch.stack([torch.tensor(squash(decode(p.read_bytes(), p.name), 48)) for p in paths])
    backbone, device = load_backbone("dino-vits16", 48), choose_device("cuda")
    method, labels = choose_method("wfrm", steps=8), torch.arange(10) // 2
    with own_modes(device):
        exact, half = (
            fine_tune(make_encoder(backbone, 48, device, dtype), method, images, labels).losses
            for dtype in (torch.float32, torch.float16)
        )
    assert exact[-1] < 0.9 * exact[0]
    assert half == pytest.approx(exact, rel=0.01)
    assert half != exact


@pytest.mark.cuda
def test_no_method_needs_float64_on_the_device(
    toy_store, tiny, toy_images, tiny_backbone, monkeypatch
):
    monkeypatch.setattr(gpu, "has_float64", False)
    run = evaluate(toy_store, VIT_METHODS, 1, backbone=tiny_backbone, device="cuda", **EPISODES)
    assert len(run.scores) == len(VIT_METHODS)
    classifier = tiny(method="auto", device="cuda").fit(toy_images)
    assert len(classifier.predict(sorted(toy_images.glob("*/*")))) == 8
    assert trainer(ERM(), "cuda").run().done == 6


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)"),
    ],
)
@pytest.mark.parametrize(("owner", "name"), [(finetune, "upload"), (torch.optim.AdamW, "step")])
def test_running_out_of_memory_anywhere_is_explained(
    error, owner, name, toy_store, tiny, toy_images, tiny_backbone, monkeypatch
):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(InputError, match=r"Memory ran out.*--image-size"):
        evaluate(toy_store, "wfrm", 1, backbone=tiny_backbone, **EPISODES)
    with pytest.raises(InputError, match=r"Memory ran out.*--image-size"):
        tiny().fit(toy_images)


def test_other_errors_of_a_gpu_are_not_blamed_on_memory():
    assert not is_out_of_memory(torch.AcceleratorError("CUDA error: an illegal memory access"))


def test_a_run_begun_in_float32_resumes_where_auto_means_float16(
    toy_store, tiny_backbone, tmp_path, monkeypatch
):
    options = {"backbone": tiny_backbone, **EPISODES}
    evaluate(toy_store, "wfrm", 1, tmp_path / "begun", precision="fp32", **options)
    monkeypatch.setattr(devices, "fast_precisions", lambda device: ["fp16", "fp32"])
    for folder, precision in [("begun", "fp32"), ("new", "fp16")]:
        run = evaluate(toy_store, "wfrm", 2, tmp_path / folder, **options)
        assert (run.manifest.settings["precision"], len(run.scores)) == (precision, 2)


def test_compiling_is_no_part_of_what_is_stored(
    toy_store, toy_images, tiny_backbone, tmp_path, cli, monkeypatch
):
    asked = []
    monkeypatch.setattr(ViTEncoder, "compile", lambda encoder: asked.append(encoder))
    common = ["--backbone", tiny_backbone, "--image-size", 32, "--steps", 2, "--method", "wfrm"]
    run = ["evaluate", toy_store, "--out", tmp_path / "run", "--way", 2, "--shot", 1, *common]
    for number, choice in enumerate(["off", "auto", "on"], start=1):
        assert cli(*run, "--query", 1, "--episodes", number, "--compile", choice).status == 0
        assert (
            cli("fit", toy_images, "--out", tmp_path / choice, *common, "--compile", choice).status
            == 0
        )
        assert bool(asked) == (choice == "on")
    assert len(set(asked)) == 2
    cli(*run, "--compile", "yes").assert_refused("--compile", "auto, on, off")
    with pytest.raises(InputError, match="auto, on, off"):
        metatrain(toy_store, tmp_path / "weights", compile=True)
