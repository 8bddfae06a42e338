import inspect
import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from PIL import Image
from typer.main import get_command

import fsl_wfrm
from fsl_wfrm.backbones.metatrained import BackboneFile
from fsl_wfrm.cli import app
from fsl_wfrm.cli.evaluate import METHODS as LISTED
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.results import load_run
from tests.dg.helpers import write_domains
from tests.helpers import save_timm_folder, write_classes


@pytest.fixture
def evaluate(cli, toy_store, tiny_backbone, tmp_path):
    fixed = ["--out", tmp_path / "run", "--backbone", tiny_backbone, "--image-size", 32]
    return lambda *flags, store=toy_store: cli("evaluate", store, *fixed, *flags)


def test_from_folders_to_a_report(cli, evaluate, tmp_path):
    images, store = write_classes(tmp_path / "d", dict.fromkeys("abcde", 6)), tmp_path / "pets.h5"
    assert cli("convert", images, store).out == ""
    assert "5 classes, 30 images, 6 each" in cli("info", store).out

    sizes = ("--episodes", 2, "--way", 3, "--shot", 2, "--query", 4)
    episodes = [json.loads(line) for line in cli("episodes", store, *sizes).out.splitlines()]
    assert [(e["index"], len(e["classes"]), e["shots"], e["query"]) for e in episodes] == [
        (index, 3, [2, 2, 2], 4) for index in (0, 1)
    ]

    result = evaluate(*sizes, "--steps", 2, store=store)
    assert "100%" in result.err
    assert "left" in result.err
    assert result.out == cli("report", tmp_path / "run").out
    rows = cli("report", tmp_path / "run", "--format", "json", "--baseline", "ett").json()
    assert [(row["dataset"], row["method"], row["episodes"]) for row in rows] == [
        ("pets", method, 2) for method in ("protonet", "ett", "fgsm-f", "wfrm")
    ]
    assert list(rows[0])[3:] == ["accuracy", "ci95", "gain", "gain_ci95"]
    assert "wfrm 2/2 episodes" in cli("info", tmp_path / "run").out
    cli("report", tmp_path / "run", "--baseline", "lora").assert_refused('baseline "lora"')
    cli("report", tmp_path / "run", "--format", "pdf").assert_refused('format "pdf"')


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--method", "wfrn"], 'Unknown method "wfrn". Choose from: protonet, protonet-euclidean'),
        (["--shot", 12], 'Class "class0" of "toy" has 12 images, but 12 shots'),
        (["--backbone", "missing.pth"], "missing.pth does not exist"),
        (["--backbone", __file__], "not a weights file"),
        (["--image-size", 30], "multiple of the patch size"),
        (["--shard", "4/3"], "--shard must"),
        (["--disjoint", "--way", 7, "--shot", 2], "runs out of images"),
        (["--episodes", 0], "--episodes must"),
        (["--steps", -1], "--steps must"),
        (["--lr", "nan"], "--lr must"),
        (["--rho", -1], "rho must"),
        (["--alpha", 2], "alpha must"),
        (["--precision", "fp8"], "auto, fp32, bf16"),
        (["--max-memory", "lots"], "such as 4GB"),
        (["--out", __file__], "is a file"),
    ],
)
def test_mistakes_exit_with_a_message_and_leave_no_run(flags, phrase, evaluate, tmp_path):
    evaluate(*flags).assert_refused(phrase)
    assert not (tmp_path / "run").exists()


def test_missing_and_truncated_stores(cli, evaluate, toy_store, tmp_path):
    cut = tmp_path / "cut.h5"
    cut.write_bytes(toy_store.read_bytes()[:-1000])
    for store, phrase in ((cut, "truncated"), (tmp_path / "none.h5", "none.h5 does not exist")):
        for result in (evaluate(store=store), cli("episodes", store), cli("info", store)):
            result.assert_refused(phrase)
    cli("report", tmp_path).assert_refused("no run.json")


def test_cuda_without_a_gpu(evaluate, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    evaluate("--device", "cuda").assert_refused("CUDA GPU", "--device cpu")


def test_a_non_finite_loss(evaluate):
    evaluate("--method", "wfrm", "--lr", 1e30).assert_refused("loss is not finite")


def test_a_flag_overrides_the_config_file(cli, evaluate, toy_store, tmp_path):
    config = tmp_path / "c.toml"
    text = 'method = ["ett", "wfrm"]\r\nepisodes = 1\r\nsteps = 1\r\nway = 4\r\nflat = true\r\n'
    config.write_text(text + 'max_memory = "20GB"\r\nrho = 2', encoding="utf-8-sig")
    assert evaluate("--config", config, "--way", 2).status == 0
    run = json.loads((tmp_path / "run/run.json").read_text())
    assert (run["settings"]["way"], run["settings"]["flat"]) == (2, True)
    assert run["planned"] == {"toy": {"ett": 1, "wfrm": 1}}
    assert run["methods"]["wfrm"]["perturbation"]["rho"] == 2
    assert len(cli("episodes", toy_store, "--config", config).json()["classes"]) == 4


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("stepz = 3", 'Did you mean "steps"'),
        ("steps = 2.5", "--steps"),
        ("steps = ", "line 1"),
        ("[evaluate]\nsteps = 3", "top level"),
        ("image_size = 32\nimage-size = 16", "twice"),
    ],
)
def test_bad_config_files(text, phrase, evaluate, tmp_path):
    (tmp_path / "c.toml").write_text(text + "\n")
    evaluate("--config", tmp_path / "c.toml").assert_refused(phrase)


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "fsl_wfrm", "evaluate", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "h5py", "PIL", "sklearn"}


def test_a_terminal_gets_a_bar_with_the_time_left(tmp_path):
    images = write_classes(tmp_path / "d", {"a": 2, "b": 2})
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "fsl_wfrm", "convert", images, tmp_path / "s.h5"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    with subprocess.Popen(command, stderr=terminal, env=environment):
        os.close(terminal)
        shown = b""
        with suppress(OSError):  # Linux's way of saying that the other end has closed.
            while data := os.read(screen, 4096):
                shown += data
    os.close(screen)
    assert "━" in shown.decode()
    assert "0:00:00 left  4/4 images" in shown.decode()


@pytest.mark.parametrize("name", ["evaluate", "metatrain", "dg"])
def test_a_commands_flags_are_its_functions_keywords_with_the_same_defaults(name):
    flags = {
        own.name: None if own.required else own.default
        for own in get_command(app).commands[name].params
    }
    parameters = inspect.signature(
        getattr(fsl_wfrm, "evaluate_dg" if name == "dg" else name)
    ).parameters
    keywords = {
        k: None if own.default is own.empty else own.default for k, own in parameters.items()
    }
    del flags["config"], keywords["progress"]
    if name == "evaluate":
        del keywords["sweep"]  # On the command line, a field goes in the method's name.
        keywords["method"] = ",".join(keywords.pop("methods"))
    assert flags == keywords


def test_the_help_lists_the_table_of_methods():
    assert LISTED.partition(".")[0].split(", ") == list(METHODS)


@pytest.fixture
def command(request, cli, tmp_path):
    """Runs `evaluate`, `metatrain` or `dg` briefly on three folders of class folders."""
    data = write_domains(tmp_path / "data", ["train", "val", "test"], count=4)
    if request.param != "dg":  # Splits of classes share none.
        for folder in list(data.glob("*/*")):
            folder.rename(folder.with_name(f"{folder.parent.name}-{folder.name}"))
    else:
        for folder, name in zip(sorted(data.iterdir()), "abc", strict=True):
            folder.rename(folder.with_name(name))
    episodes = ["--way", 2, "--shot", 1, "--query", 1, "--episodes", 1]
    brief = {
        "evaluate": [*episodes, "--method", "protonet"],
        "metatrain": [*episodes, "--validation-episodes", 1],
        "dg": ["--recipe", "frozen", "--target", "a", "--steps", 1, "--weight-decay", 0],
    }
    return lambda out, *flags: cli(request.param, data, "--out", out, *brief[request.param], *flags)


@pytest.mark.parametrize("command", ["evaluate", "metatrain", "dg"], indirect=True)
def test_a_bad_image_size_is_refused_before_any_image_is_decoded(
    command, tiny_backbone, tmp_path, monkeypatch
):
    monkeypatch.setattr(Image, "open", lambda *_, **__: pytest.fail("An image was opened."))
    outcome = command(tmp_path / "out", "--backbone", tiny_backbone, "--image-size", 30)
    outcome.assert_refused("multiple of the patch size")


@pytest.mark.parametrize("command", ["evaluate", "metatrain", "dg"], indirect=True)
def test_the_size_is_the_backbones_own_unless_the_work_began_at_224(command, tmp_path):
    def size_of(out, *flags):
        outcome = command(tmp_path / out, "--backbone", tmp_path / "vit", *flags)
        assert outcome.status == 0, outcome.err
        if (tmp_path / out).is_file():
            return BackboneFile.read(tmp_path / out).training["settings"]["image_size"]
        return load_run(tmp_path / out).manifest.settings["image_size"]

    save_timm_folder(tmp_path / "vit", "test_vit", depth=1)  # timm gives it 160 pixels.
    assert size_of("new") == 160
    assert size_of("old", "--image-size", 224) == size_of("old") == 224
