"""The README's commands, with small local files for its downloads and a tiny backbone."""

import csv
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from sklearn.datasets import load_digits

from tests.helpers import ROOT, write_classes

# What follows these sections is measured, and takes hours.
TEXT = (ROOT / "README.md").read_text(encoding="utf-8").partition("\n## Results")[0]


def blocks(language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", TEXT)


@pytest.fixture
def downloads(tmp_path_factory):
    """Miniatures of the two archives, under their real names."""
    folder = tmp_path_factory.mktemp("downloads")
    characters = [f"Keble/character0{number}" for number in range(1, 6)]
    write_classes(folder / "images_evaluation", dict.fromkeys(characters, 20))
    shutil.make_archive(folder / "images_evaluation", "zip", folder, "images_evaluation")
    kinds = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    write_classes(folder / "flower_photos", dict.fromkeys(kinds, 11), noise=30)
    archive = shutil.make_archive(folder / "flower_photos", "gztar", folder, "flower_photos")
    shutil.move(archive, folder / "flower_photos.tgz")
    return folder


def label_forty_digits(worker):
    """Stands in for the person at the page, whose keys tests/labelling/test_page.py presses."""
    project, truth = worker.project, load_digits().target
    project.encode()
    for guess in project.suggest(40):
        project.label(guess.image, str(truth[int(re.search(r"\d+", guess.image)[0])]))
    project.save_model()


@contextmanager
def served(arguments):
    """The address of a server on any free port."""
    command = [sys.executable, "-m", "fsl_wfrm", "serve", *arguments, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://[\d.:]+", process.stderr.readline())[0]
        finally:
            process.terminate()


def shell(line):
    return subprocess.check_output(["bash", "-eo", "pipefail", "-c", line], text=True)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_its_commands_give_a_labelled_model_a_served_one_and_tables(
    cli, downloads, tiny_backbone, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("fsl_wfrm.web.label.work_until_interrupted", label_forty_digits)
    make, activate, *lines = "".join(blocks("sh")).splitlines()
    assert (make, activate) == ("make demo", "source .venv/bin/activate")
    (demo,) = re.findall(r"\ndemo:.*\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text())
    tiny = ["--backbone", tiny_backbone, "--image-size", 32]
    smaller = {"convert": ["--allow-partial"], "label": [*tiny, "--no-browser"], "fit": tiny}
    smaller |= {"evaluate": [*tiny, "--steps", 1], "demo": [*tiny, "--steps", 1, "--episodes", 1]}
    printed, lines = {}, iter([demo, *lines])
    for line in lines:
        if line.startswith("fsl-wfrm serve "):
            with served(line.split()[2:]) as address:
                answer = json.loads(shell(next(lines).replace("http://127.0.0.1:8000", address)))
        elif line.startswith("fsl-wfrm "):
            line, _, file = line.partition(" > ")
            _, command, *arguments = shell(f"printf '%s\\n' {line}").splitlines()
            outcome = cli(command, *arguments, *smaller.get(command, []))
            assert outcome.status == 0, outcome.err
            printed[file or command] = outcome.out
        else:
            shell(re.sub(r"https?://\S*/", f"{downloads.as_uri()}/", line))

    assert "Gain over protonet" in printed["demo"]
    assert "<img" in (tmp_path / "runs/demo.html").read_text(encoding="utf-8")
    first, *others = csv.DictReader(printed["runs/digits.csv"].splitlines())
    assert 1 + len(others) == len(load_digits().target)
    assert answer["label"] == first["label"]
    assert answer["probability"] == pytest.approx(float(first["probability"]), abs=1e-3)
    assert (tmp_path / "runs/sorted" / answer["label"] / "digit-0000.png").exists()
    assert re.search(r"(?m)^daisy ", printed["predict"])
    for method in ("protonet", "instant", "wfrm"):
        assert re.search(rf"(?m)^omniglot.* {method} +3 +[\d.]+ ± ", printed["report"])


def test_its_loss_is_above_the_plain_one_and_trains_the_features():
    torch.manual_seed(0)
    head, features = torch.nn.Linear(8, 3), torch.randn(6, 8, requires_grad=True)
    scope = {"head": head, "features": features, "labels": torch.arange(6) % 3}
    (code,) = (block for block in blocks("python") if "wfrm_loss" in block)
    exec(code, scope)
    assert scope["loss"] > torch.nn.functional.cross_entropy(head(features), scope["labels"])
    assert torch.autograd.grad(scope["loss"], features)[0].any()
