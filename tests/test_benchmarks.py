"""The benchmarks measure what they say. No test here depends on a time."""

import io
import json
import re

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import accuracy, cifar_fs, dg_speed, speed
from benchmarks.contenders import Plain, timm_model
from fsl_wfrm.backbones import Backbone, load_backbone
from fsl_wfrm.backbones.kernels import Kernels, plain_attention
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.dg.algorithms import ALGORITHMS
from fsl_wfrm.episodes import Sampler, open_store
from fsl_wfrm.fewshot.finetune import Tuner
from fsl_wfrm.fewshot.frozen import FrozenPass
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.results import load_run
from tests.dg.helpers import write_domains
from tests.helpers import tiny_vit, write_classes

LABELS = torch.arange(8) % 3
IMAGES = torch.randn(8, 3, 48, 48, generator=torch.Generator().manual_seed(0))


def test_the_plain_loop_takes_the_same_steps_as_ours(tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    encoder = ViTEncoder(backbone, 48)
    ours = Tuner(encoder, METHODS["wfrm"], IMAGES, LABELS, seed=0)
    plain = Plain(timm_model(backbone, 48, "cpu"), ours, IMAGES, LABELS)
    for _ in range(5):
        torch.testing.assert_close(ours.step(), plain.step())


def test_the_count_of_operations_matches_pytorchs():
    backbone = Backbone("tiny", tiny_vit(depth=12, embed_dim=64), Conventions())
    encoder = ViTEncoder(backbone, 48, kernels=Kernels(attention=plain_attention))
    tuner = Tuner(encoder, METHODS["wfrm"], IMAGES, LABELS, seed=0)
    with FlopCounterMode(display=False) as counter:
        encoder.features(tuner.tokens, tuner.adapter()).sum().backward()
    assert 8 * speed.step_flops(encoder, 3) == pytest.approx(counter.get_total_flops(), rel=0.02)


@pytest.mark.parametrize("fits", [True, False])
def test_the_quick_report(fits, tiny_backbone, capsys, monkeypatch):
    if not fits:
        monkeypatch.setattr(speed, "spare_bytes", lambda *_: 1000)
    speed.main(["--quick", "--json", "--backbone", str(tiny_backbone), "--image-size", "32"])
    report = json.loads(capsys.readouterr().out)
    times = report["seconds_per_step"]
    assert (report["support_images"], report["precision"][-2:] in ("16", "32")) == (25, True)
    assert report["ceiling_share"] > 0
    for rival in ("plain", "peft"):
        assert report[f"speedup_vs_{rival}"] == (times[rival] / times["ours"] if fits else None)
    assert ("plain does not fit in memory" in str(report["notes"])) != fits


def test_the_dg_benchmark_reports_ratios_and_waiting(tmp_path, capsys, monkeypatch):
    def clock(take_step, _):
        """Known times, on a machine that slows down, after two rounds that must not count."""
        take_step()
        method, step = take_step.func.__self__.training.configuration, take_step.args[0]
        is_sam = method.algorithm == ALGORITHMS["sam"]
        cost = 2.0 if is_sam else 1.25 if method.objective.perturbation else 1.0
        return 99.0 if step < 2 else cost * step

    monkeypatch.setattr(dg_speed, "seconds", clock)
    options = ["--backbone", "convnet", "--image-size", "16", "--rounds", "4"]
    dg_speed.main([str(write_domains(tmp_path)), *options])
    report = capsys.readouterr().out
    assert re.findall(r"(\S+): (\S+) s a step, (\S+) times", report) == [
        ("erm", "3.5000", "1.000"),
        ("erm+wfrm", "4.3750", "1.250"),
        ("sam", "7.0000", "2.000"),
    ]
    assert [0 < float(share) < 100 for share in re.findall(r"data (\S+)%", report)] == [True] * 2


def test_the_jpeg_copy_of_a_benchmark_gives_the_same_episodes(toy_store, tmp_path):
    copy = cifar_fs.save_as_jpegs(toy_store, tmp_path / "jpegs")
    with open_store(toy_store) as original, open_store(copy) as compressed:
        assert Sampler(compressed).episode(0) == Sampler(original).episode(0)
        for index in range(len(original)):
            expected = io.BytesIO()
            original.image(index).save(expected, "JPEG", quality=75)
            assert compressed.read(index) == expected.getvalue()


def test_the_accuracy_table_pairs_methods_and_resumes(tiny_backbone, tmp_path, capsys, monkeypatch):
    for name in ("gtsrb", "quickdraw"):
        write_classes(tmp_path / name, dict.fromkeys("abcde", 16))
    flags = [str(tmp_path), "--out", str(tmp_path / "out"), "--backbone", str(tiny_backbone)]
    flags += ["--sets", "gtsrb", "quickdraw", "--shot", "1", "--episodes", "2"]
    flags += ["--method", "protonet,wfrm"]
    rates, step = set(), Tuner.step
    monkeypatch.setattr(Tuner, "step", lambda t: rates.add(t.method.schedule.lr) or step(t))
    accuracy.main(flags)
    table, run = capsys.readouterr().out, load_run(tmp_path / "out/1-shot")
    gains = [
        g for name in ("traffic_sign", "quickdraw") for g in run.gains(name, "protonet", "wfrm")
    ]
    assert f"{sum(gains) / 4:+.1f} ± " in re.findall("`protonet`.*", table)[0]
    assert rates == {5e-3, 1e-3}
    monkeypatch.delattr(Tuner, "step")
    accuracy.main(flags)
    assert capsys.readouterr().out == table


def test_the_accuracy_script_times_each_method_with_its_own_encoding(
    tiny_backbone, tmp_path, capsys, monkeypatch
):
    write_classes(tmp_path / "gtsrb", dict.fromkeys("abcde", 16))
    flags = [str(tmp_path), "--out", str(tmp_path / "out"), "--backbone", str(tiny_backbone)]
    flags += ["--sets", "gtsrb", "--episodes", "1", "--shot", "1", "--image-size", "32"]
    counts, encode = [], FrozenPass.encode
    monkeypatch.setattr(FrozenPass, "encode", lambda f, x: counts.append(len(x)) or encode(f, x))
    accuracy.main([*flags, "--method", "protonet,instant", "--time"])
    assert counts == [80] * 3  # The first is the warm-up.
    (score,) = (s for s in load_run(tmp_path / "out/timing").scores if s.method == "instant")
    assert re.search(rf"`instant`.* {score.seconds:.1f} \|", capsys.readouterr().out)
