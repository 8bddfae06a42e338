import logging
import zipfile

import pytest
import torch
from torch._dynamo.utils import counters

from fsl_wfrm import evaluate
from fsl_wfrm.backbones import compiled, make_encoder
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.backbones.block import block
from fsl_wfrm.backbones.compiled import wants_compiling
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.evaluation import episodes as scoring
from fsl_wfrm.fewshot.finetune import fine_tune
from fsl_wfrm.fewshot.methods.choosing import choose_method
from tests.helpers import DEVICES, shared, tiny_vit
from tests.simgpu import gpu

BACKBONE = Backbone("tiny", tiny_vit(depth=3).requires_grad_(False), Conventions())
# Ways and numbers of images, some of which equal each other or one of the model's own sizes.
SHAPES = [(2, 2), (3, 7), (5, 5), (2, 17), (16, 32), (17, 40), (4, 9), (6, 33), (7, 16), (9, 130)]


def losses(encoder, way=3, count=7, method="wfrm", chunking=None):
    images = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(count))
    method = choose_method(method, steps=3, lr=0.01)
    return fine_tune(encoder, method, images, torch.arange(count) % way, chunking=chunking).losses


def encoders(device="cpu", dtype=torch.float32):
    eager, fast = (make_encoder(BACKBONE, 32, device, dtype) for _ in range(2))
    fast.compile()
    return eager, fast


@pytest.mark.parametrize("device", DEVICES)
def test_ten_shapes_compile_once_and_give_the_eager_losses(device, caplog):
    torch.compiler.reset()
    counters.clear()
    eager, fast = encoders(device)
    for shape in SHAPES:
        assert losses(fast, *shape) == pytest.approx(losses(eager, *shape), rel=1e-4, abs=1e-6)
    replayed = losses(fast, 3, 11, chunking=Chunking(3, held=5))
    assert replayed == pytest.approx(losses(eager, 3, 11), rel=1e-4)
    assert "failed" not in caplog.text
    assert counters["stats"]["unique_graphs"] == (0 if gpu.installed else 1)


@pytest.mark.parametrize(("method", "dtype"), [("wfrm", torch.float16), ("lora", torch.float32)])
def test_other_adapters_and_precisions_trace_as_one_graph(method, dtype, caplog, monkeypatch):
    """Without making kernels, which is slow."""
    traced = torch.compile(block, fullgraph=True, dynamic=False, backend="aot_eager")
    monkeypatch.setattr(compiled, "_compile", lambda: traced)
    eager, fast = encoders(dtype=dtype)
    assert losses(fast, method=method) == pytest.approx(losses(eager, method=method), rel=1e-3)
    assert "failed" not in caplog.text


def without_compiler(*arguments):
    raise RuntimeError("No C++ compiler was found.\nAnd much more.")


def wrong_output(*arguments):
    return 1.001 * block(*arguments)


def wrong_gradient(x, weights, prefixes, design):
    return block(x, weights, 2 * prefixes - prefixes.detach(), design)


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (without_compiler, "No C++ compiler was found."),
        (wrong_output, "1.0e-03 from the eager"),
        (wrong_gradient, "1.0e+00 from the eager"),
    ],
)
def test_a_bad_compiler_gives_one_notice_and_the_eager_losses(broken, cause, caplog, monkeypatch):
    monkeypatch.setattr(compiled, "_compile", lambda: broken)
    eager, fast = encoders()
    assert losses(fast) == losses(eager)
    (notice,) = (r.getMessage() for r in caplog.records if r.levelno == logging.WARNING)
    assert "without --compile" in notice
    assert cause in notice


def test_running_out_of_memory_is_not_taken_for_a_bad_compiler(caplog, monkeypatch):
    def cramped(x, *rest):
        if len(x) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return block(x, *rest)

    monkeypatch.setattr(compiled, "_compile", lambda: cramped)
    eager, fast = encoders()
    assert losses(fast) == pytest.approx(losses(eager), rel=1e-4)
    assert "Memory ran out" in caplog.text
    assert "failed" not in caplog.text


def test_auto_compiles_only_a_long_job_on_a_gpu():
    cpu, cuda, paper, one_fit = torch.device("cpu"), torch.device("cuda"), 600 * 3 * 40, 6 * 40
    assert wants_compiling("auto", cuda, paper)
    assert not wants_compiling("auto", cuda, one_fit)
    assert not wants_compiling("auto", cpu, paper)
    assert not wants_compiling("off", cuda, paper)
    assert wants_compiling("on", cpu, 1)


@pytest.mark.weights
def test_the_papers_setting_compiles_once_on_omniglot(tmp_path, monkeypatch, caplog):
    """DINO's weights, on smaller images than the paper's."""
    with zipfile.ZipFile(shared("data/omniglot.zip")) as archive:
        names = [n for n in archive.namelist() if "images_evaluation/Angelic/character0" in n]
        archive.extractall(tmp_path, names)
    store = convert(next(tmp_path.rglob("Angelic")), tmp_path / "omniglot.h5", dataset="folders")
    fitted = []

    def noting(*arguments, **options):
        fitted.append(fine_tune(*arguments, **options))
        return fitted[-1]

    monkeypatch.setattr(scoring, "fine_tune", noting)
    torch.compiler.reset()
    counters.clear()
    setting = {"paper": True, "image_size": 48, "query": 1, "steps": 3, "precision": "fp32"}
    for way, shot in ((2, 1), (3, 2), (5, 1)):  # The first test has ten shapes.
        for choice in ("on", "off"):
            evaluate(store, "wfrm", 1, way=way, shot=shot, compile=choice, device="cpu", **setting)
        assert fitted[-2].losses == pytest.approx(fitted[-1].losses, abs=2e-5)
    assert "failed" not in caplog.text
    assert counters["stats"]["unique_graphs"] == 1
