"""Stored runs of `dg` open, and are extended unless their row has since been corrected."""

import json
import shutil

import pytest

from fsl_wfrm import DGModel, InputError, evaluate_dg
from fsl_wfrm.results import load_run
from fsl_wfrm.results.log import stamp
from fsl_wfrm.results.manifest import Manifest
from tests.helpers import DATA, picture


@pytest.mark.parametrize(
    ("algorithm", "difference"),
    [("crossgrad", "normalised is false"), ("eisnet", "as_released is false")],
)
def test_a_corrected_algorithm_reports_and_is_not_extended(algorithm, difference, train, tmp_path):
    options = {"target": "a", "perturbation": "wfrm", "steps": 2}
    options |= {"backbone": "test_resnet", "weights": "random", "lr": 0.01}
    summary, row = train(algorithm=algorithm, **options).summary(), f"{algorithm}+wfrm"
    # The samples have no trials, so this run is made to look as they do.
    sample = json.loads((DATA / f"v4/dg-{algorithm}/run.json").read_text())
    own = json.loads((tmp_path / "run/run.json").read_text())
    own["methods"][row]["algorithm"] = sample["methods"][row]["algorithm"]
    own |= {key: sample[key] for key in ("format_version", "launches")}
    (tmp_path / "run/run.json").write_text(json.dumps(own))
    (log,) = tmp_path.glob("run/*.jsonl")
    log.write_text(json.dumps(json.loads(log.read_text()) | {"stamp": None}) + "\n")

    with pytest.raises(InputError, match=f"{difference}.*corrected since.*another --out"):
        train(algorithm=algorithm, seeds=2, **options)
    stored, added = train(algorithm="erm", **options).summary()
    assert ([stored], added["method"]) == (summary, "erm+wfrm")


@pytest.mark.parametrize(
    ("algorithm", "checkpoint", "stamped"),
    [
        ("erm", "959385a4bd9f4b18ccf667b1fbaebb84", "b327b236de35004f"),
        ("crossgrad", "715d323b425a8c21a0b610d297851875", "fdcf491176c197b3"),
        ("eisnet", "b8f49ba1b7a1a9e98a02a0366cc39fb2", "66d93d3f48d6567d"),
        ("feature-critic", "525322fc0b3160426f9233f39bc4bcc9", "d149b1f371bca760"),
    ],
)
def test_checkpoints_and_stamps_are_those_of_format_5(algorithm, checkpoint, stamped, tmp_path):
    """The expected values were written by version 0.1.0."""

    def interrupt(_):
        if any(tmp_path.glob("checkpoints/*.pt")):
            raise KeyboardInterrupt

    options = {"algorithm": algorithm, "perturbation": "wfrm", "target": "none", "steps": 4}
    options |= {"backbone": "convnet", "image_size": 16, "batch_size": 4, "precision": "fp32"}
    options |= {"options": "warm_start=false" if algorithm == "feature-critic" else ""}
    with pytest.raises(KeyboardInterrupt):
        evaluate_dg(
            DATA / "v2/domains.zip", tmp_path, checkpoint_seconds=0, progress=interrupt, **options
        )
    assert [path.stem for path in tmp_path.glob("checkpoints/*.pt")] == [checkpoint]
    assert stamp(Manifest.read(tmp_path), "all", f"{algorithm}+wfrm") == stamped


def test_a_version_5_run_of_all_domains_opens_and_is_extended(tiny_backbone, tmp_path):
    folder = shutil.copytree(DATA / "v5/frozen-run", tmp_path / "run")
    (row,) = load_run(folder).summary()
    assert (row["dataset"], row["method"], row["episodes"]) == ("all", "erm+wfrm", 1)
    model = DGModel.load(folder / "models/all/erm+wfrm/seed0.safetensors", backbone=tiny_backbone)
    assert model.predict_proba(picture(0, 9))[0].tolist() == pytest.approx(
        [0.55425, 0.44575], abs=1e-4
    )
    options = {
        "recipe": "frozen",
        "target": "none",
        "perturbation": "wfrm",
        "rho": 0.01,
        "steps": 20,
    }
    options |= {"backbone": tiny_backbone, "image_size": 32, "precision": "fp32"}
    run = evaluate_dg(DATA / "v2/domains.zip", folder, seeds=2, **options)
    assert run.summary()[0]["episodes"] == 2
