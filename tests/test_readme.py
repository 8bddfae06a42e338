"""The README's commands, with small local files for its downloads and a tiny backbone."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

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


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_its_commands_give_tables_and_a_deployed_model(
    cli, downloads, tiny_backbone, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make, activate, *lines = "".join(blocks("sh")).splitlines()
    assert (make, activate) == ("make demo", "source .venv/bin/activate")
    (demo,) = re.findall(r"\ndemo:.*\n\t\$\(BIN\)/(.*)", (ROOT / "Makefile").read_text())
    tiny = ["--backbone", tiny_backbone, "--image-size", 32, "--steps", 1]
    smaller = {"demo": [*tiny, "--episodes", 1], "convert": ["--allow-partial"]}
    smaller |= {"evaluate": tiny, "fit": tiny}
    printed = {}
    for line in (demo, *lines):
        if line.startswith("fsl-wfrm "):
            _, command, *arguments = shlex.split(line)
            outcome = cli(command, *arguments, *smaller.get(command, []))
            assert outcome.status == 0, outcome.err
            printed[command] = outcome.out
        else:
            local = re.sub(r"https?://\S*/", f"{downloads.as_uri()}/", line)
            subprocess.run(["bash", "-eo", "pipefail", "-c", local], check=True)

    assert "Gain over protonet" in printed["demo"]
    assert "<img" in (tmp_path / "runs/demo.html").read_text(encoding="utf-8")
    for method in ("protonet", "instant", "wfrm"):
        assert re.search(rf"(?m)^omniglot.* {method} +3 +[\d.]+ ± ", printed["report"])
    assert "daisy" in printed["predict"]

    (code,) = (block for block in blocks("python") if "OnnxModel" in block)
    alone = "import sys; sys.modules['torch'] = None\n"
    label, probability = subprocess.check_output([sys.executable, "-c", alone + code]).split()
    (row,) = cli("predict", "model.safetensors", "new.jpg", "--format", "json").json()
    assert (label, float(probability)) == (b"daisy", pytest.approx(row["probability"], abs=1e-4))


def test_its_loss_is_above_the_plain_one_and_trains_the_features():
    torch.manual_seed(0)
    head, features = torch.nn.Linear(8, 3), torch.randn(6, 8, requires_grad=True)
    scope = {"head": head, "features": features, "labels": torch.arange(6) % 3}
    (code,) = (block for block in blocks("python") if "wfrm_loss" in block)
    exec(code, scope)
    assert scope["loss"] > torch.nn.functional.cross_entropy(head(features), scope["labels"])
    assert torch.autograd.grad(scope["loss"], features)[0].any()
