import errno
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

from fsl_wfrm.errors import InputError
from fsl_wfrm.report.page import page, write_page
from fsl_wfrm.runtime import atomic
from fsl_wfrm.runtime.atomic import replacing, require_writable, taking_turns

DATA = Path(__file__).parents[1] / "data"
KINDS = (
    "a model",
    "a backbone",
    "an ONNX model",
    "a store",
    "a checkpoint",
    "a NumPy archive",
    "an HTML page",
)
OPENING = (
    '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
    '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
)
# How the three kinds of page that 0.1 wrote go on from there.
EARLIER_PAGES = (
    "<title>Few-shot results</title>\n<style>\nbody { font: 15px/1.45 system-ui",
    "<title>Worst-case features</title>\n<style>\n:root { color-scheme: light dark;",
    '<meta http-equiv="Content-Security-Policy"\n'
    "      content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n<style>\n"
    ":root { color-scheme: light dark; font: 14px/1.4 system-ui, sans-serif; }",
)


def kinds_that_replace(path):
    before, allowed = path.read_bytes(), []
    for kind in KINDS:
        try:
            require_writable(path, kind=kind)
            allowed.append(kind)
        except InputError:
            refused = pytest.raises(InputError, match=f"is not {kind} that fsl-wfrm wrote")
            with refused, replacing(path, kind) as temporary:
                temporary.write_text("new")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
    return allowed


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("v1/model.safetensors", ["a model"]),
        ("v5/resnet.safetensors", ["a model"]),
        ("v2/run/models/b/erm+wfrm/seed0.safetensors", ["a model"]),
        ("v3/backbone.safetensors", ["a backbone"]),
        ("v3/metatraining/w.safetensors.checkpoint", ["a checkpoint"]),
        ("v1/store.h5", ["a store"]),
        ("v5/ranged.h5", ["a store"]),
        ("reference_episode.safetensors", []),
        ("v2/domains.zip", []),
        ("v1/run/run.json", []),
    ],
)
def test_a_stored_file_is_replaced_only_by_its_own_kind(name, kinds, tmp_path):
    assert kinds_that_replace(Path(shutil.copy(DATA / name, tmp_path))) == kinds


def test_a_users_own_weights_and_arrays_are_never_replaced(tmp_path):
    path, features = tmp_path / "mine.npz", np.ones((2, 3), np.float32)
    paths = np.array(["a.png", "b.png"])
    save_file({"w": features}, path, {"note": '"format":"fsl-wfrm-model"'})
    assert kinds_that_replace(path) == []
    with h5py.File(path, "w", libver="latest") as file:
        file["offsets"] = [1, 2]
    assert kinds_that_replace(path) == []
    for arrays in (
        {"x": features},
        {"paths": paths},
        {"paths": features, "features": features},
        {"paths": paths, "labels": paths, "features": features},
        {"paths": paths, "features": features, "y": paths},
    ):
        np.savez(path, **arrays)
        assert kinds_that_replace(path) == []
    np.savez(path, paths=paths, features=features)  # As `embed` does.
    assert kinds_that_replace(path) == ["a NumPy archive"]


def test_an_onnx_file_is_ours_by_the_metadata_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_END_BYTES", 100)
    weights = onnx.numpy_helper.from_array(np.ones(999, np.float32), "w")
    graph = onnx.helper.make_graph([], "g", [], [], [weights])
    model, path = onnx.helper.make_model(graph, producer_name="pytorch"), tmp_path / "m.onnx"
    onnx.save(model, path)
    assert kinds_that_replace(path) == []
    onnx.helper.set_model_props(model, {"format": "fsl-wfrm-onnx", "format_version": "1"})
    onnx.save(model, path)
    assert kinds_that_replace(path) == ["an ONNX model"]


def test_only_our_own_pages_are_replaced(tmp_path):
    path = tmp_path / "index.html"
    path.write_text(f"{OPENING}<title>My notes on fsl-wfrm</title>\n<style>")
    assert kinds_that_replace(path) == []
    for rest in EARLIER_PAGES:
        path.write_text(OPENING + rest)
        assert kinds_that_replace(path) == ["an HTML page"]
    write_page(path, page("base.html", "New"))
    assert kinds_that_replace(path) == ["an HTML page"]


COUNTER = """
import sys
from pathlib import Path
from fsl_wfrm.runtime.atomic import replacing, taking_turns
path = Path(sys.argv[1])
print(flush=True), input()
for _ in range(60):
    with taking_turns(path):
        count = int(path.read_text())
        with replacing(path) as temporary:
            temporary.write_text(str(count + 1))
"""
KILLED = """
import os, sys
from pathlib import Path
from fsl_wfrm.runtime.atomic import replacing, taking_turns
with taking_turns(Path(sys.argv[1])), replacing(Path(sys.argv[1])):
    os._exit(1)
"""


def test_processes_that_take_turns_lose_no_change_and_leave_no_litter(tmp_path):
    path = tmp_path / "count"
    path.write_text("0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    jobs = [subprocess.Popen([sys.executable, "-c", COUNTER, path], **pipes) for _ in range(3)]
    for job in jobs:
        job.stdout.readline()
    for job in jobs:
        os.write(job.stdin.fileno(), b"\n")
    for job in jobs:
        job.communicate()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("180", [path])


def test_the_next_attempt_clears_what_a_kill_left_but_not_another_machines_work(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    subprocess.run([sys.executable, "-c", KILLED, path], check=False)
    (leftover,) = tmp_path.glob("*.partial")
    busy, idle = (tmp_path / f"{leftover.name.split('-')[0]}-elsewhere-{n}.partial" for n in "ab")
    busy.touch()
    idle.touch()
    os.utime(idle, (0, 0))
    with taking_turns(path), replacing(path) as temporary:
        temporary.write_text("new")
    assert (path.read_text(), set(tmp_path.iterdir())) == ("new", {path, busy})


def test_a_second_writer_is_refused_and_does_not_unlock_the_first(tmp_path):
    path = tmp_path / "file"
    with replacing(path, alone=True) as temporary:
        for _ in range(2):
            refused = pytest.raises(InputError, match="Another process is writing")
            with refused, replacing(path, alone=True):
                pass
        temporary.write_text("first")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("first", [path])


def test_without_locks_the_first_to_finish_stands(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def overtaken():
        with replacing(path, alone=True) as slower:
            with taking_turns(path), replacing(path, alone=True) as faster:
                faster.write_text("faster")
            assert slower.exists()

    monkeypatch.setattr(fcntl, "flock", refuse)
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(InputError, match="meanwhile"):
        overtaken()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("faster", [path])
    assert "cannot be locked" in caplog.text
