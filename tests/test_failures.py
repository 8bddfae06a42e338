"""Real processes that are killed, run out of disk, or may open few files."""

import json
import os
import resource
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch

from fsl_wfrm import InputError, evaluate
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.results import load_run
from tests.dg.helpers import flags, same, weights, write_domains
from tests.helpers import encoded, flat_spec, picture, write_classes, write_pmf, write_records

COMMAND = [sys.executable, "-m", "fsl_wfrm"]
# Under a limit on file size, Python can leave a truncated .pyc that breaks every later import.
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
SETTINGS = {"episodes": 24, "steps": 3, "image_size": 32, "image_sampling": "buffer"}
SETTINGS |= {"precision": "fp32", "device": "cpu"}


def start(*command, limit=None, value=None):
    restrict = None if limit is None else lambda: resource.setrlimit(limit, (value, value))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(list(map(str, command)), env=ENVIRONMENT, preexec_fn=restrict, **pipes)


def finish(*command, status=0, **limits):
    with start(*command, **limits) as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    return [*command, "--master-addr", "127.0.0.1", "--master-port", port, "-m", "fsl_wfrm"]


def kill_when(condition, *command):
    with start(*command) as process:
        deadline = time.monotonic() + 120
        while not condition():
            assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.002)
        process.kill()


@pytest.fixture
def arguments(toy_store, tiny_backbone, tmp_path):
    given = [
        part for key, value in SETTINGS.items() for part in (f"--{key.replace('_', '-')}", value)
    ]
    return ["evaluate", toy_store, "--out", tmp_path, "--backbone", tiny_backbone, *given]


@pytest.fixture(scope="module")
def uninterrupted(toy_store, tiny_backbone):
    return untimed(evaluate(toy_store, backbone=tiny_backbone, **SETTINGS))


@pytest.fixture
def one_thread():
    """As in the processes that are started, since threads change the rounding."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def untimed(run):
    return [replace(score, seconds=0) for score in run.scores or run.trials]


def whole_lines(folder):
    texts = (path.read_text() for path in folder.glob("*.jsonl"))
    return [line for text in texts for line in text.splitlines() if line.endswith("}")]


def test_killed_twice_then_resumed_under_torchrun(arguments, uninterrupted, tmp_path):
    kill_when(lambda: any(tmp_path.iterdir()), *COMMAND, *arguments)
    kill_when(lambda: len(whole_lines(tmp_path)) >= 10, *COMMAND, *arguments)
    (log,) = tmp_path.glob("*.jsonl")
    log.write_bytes(log.read_bytes()[:-20])  # As if the kill had come in the middle of a line.
    assert load_run(tmp_path).unfinished()

    assert "Accuracy (%)" in finish(*torchrun(), *arguments)
    assert len(whole_lines(tmp_path)) == len(uninterrupted)
    assert untimed(load_run(tmp_path)) == uninterrupted
    launches = json.loads((tmp_path / "run.json").read_text())["launches"]
    assert {launch["shard"] for launch in launches} == {"0/1", "0/2", "1/2"}


def test_a_full_disk_keeps_the_finished_scores(arguments, uninterrupted, cli, tmp_path):
    room = 6000 + sum(len(json.dumps(s.features)) for s in uninterrupted if s.features)
    output = finish(*COMMAND, *arguments, status=2, limit=resource.RLIMIT_FSIZE, value=room)
    assert "Free some space" in output
    assert 20 < len(load_run(tmp_path).scores) < len(uninterrupted)
    assert cli(*arguments).status == 0
    assert untimed(load_run(tmp_path)) == uninterrupted


@pytest.mark.parametrize("room", [500, 100_000])
def test_a_full_disk_leaves_the_old_store_and_no_new_one(room, toy_store, tmp_path):
    images = write_classes(tmp_path / "images", {"a": 40, "b": 40})
    (tmp_path / "s.h5").write_bytes(toy_store.read_bytes())
    command = (*COMMAND, "convert", images, tmp_path / "s.h5", "--overwrite")
    assert "Free some space" in finish(*command, status=2, limit=resource.RLIMIT_FSIZE, value=room)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["images", "s.h5"]
    assert (tmp_path / "s.h5").read_bytes() == toy_store.read_bytes()


def test_a_killed_conversion_keeps_finished_stores_and_leaves_no_false_one(tmp_path):
    image = encoded(picture(0, 0, (200, 200)))
    for name, count in (("first", 2), ("second", 1500)):
        write_records(tmp_path / "in" / name, flat_spec(name, {"a": count}), {0: [image] * count})
    out = tmp_path / "out"

    def second_is_under_way():
        try:
            return any(path.stat().st_size > 10**6 for path in out.glob(".second*"))
        except FileNotFoundError:
            return False

    kill_when(second_is_under_way, *COMMAND, "convert", tmp_path / "in", out)
    (leftover,) = out.glob("*.partial")
    with pytest.raises(InputError):
        Store(leftover)
    assert [path.name for path in out.glob("*.h5")] == ["first.h5"]
    with Store(convert(tmp_path / "in", out) / "second.h5") as store:
        assert len(store) == 1500
    assert not any(out.glob(".*"))


def test_more_classes_than_open_files(tiny_backbone, tmp_path):
    sizes, files = {f"c{i}": 2 for i in range(300)}, [encoded(picture(0, i)) for i in range(2)]
    for name, write in (("records", write_records), ("pmf", write_pmf)):
        write(tmp_path / "in" / name, flat_spec(name, sizes), dict.fromkeys(range(300), files))
    limits = {"limit": resource.RLIMIT_NOFILE, "value": 256}
    finish(*COMMAND, "convert", tmp_path / "in", tmp_path / "out", **limits)
    flags = ("--backbone", tiny_backbone, "--image-size", 32, "--steps", 1, "--episodes", 20)
    flags += ("--method", "protonet,wfrm")  # Frozen and tuned methods read images differently.
    stores = (tmp_path / "out").iterdir()
    finish(*COMMAND, "evaluate", *stores, "--out", tmp_path / "run", *flags, **limits)
    assert len(load_run(tmp_path / "run").scores) == 80


def test_a_training_survives_a_full_disk_and_a_kill_and_ends_under_torchrun(
    cli, one_thread, tmp_path
):
    given = flags(steps=20, validate_every=5, perturbation="wfrm", rho=0.1, lr=0.01, device="cpu")
    arguments = ["dg", write_domains(tmp_path / "data"), *given]
    whole, run = tmp_path / "whole", tmp_path / "run"
    assert cli(*arguments, "--out", whole).status == 0
    arguments += ["--checkpoint-seconds", 0, "--out"]
    full = {"limit": resource.RLIMIT_FSIZE, "value": 100_000}
    assert "Free some space" in finish(*COMMAND, *arguments, run, status=2, **full)
    kill_when(lambda: any(run.glob("checkpoints/*.pt")), *COMMAND, *arguments, run)
    assert "Accuracy (%)" in finish(*torchrun(), *arguments, run)
    assert untimed(load_run(run)) == untimed(load_run(whole))
    for target in "abc":
        assert same(*(weights(folder, target, "erm+wfrm") for folder in (run, whole)))
