"""What a shipped model costs and loses: starting up, int8, and the server under load."""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from PIL import Image

from fsl_wfrm import OnnxModel
from fsl_wfrm.images.folders import find_images
from fsl_wfrm.model.onnxmodel import require_onnx
from fsl_wfrm.report.tables import markdown

COMMAND = [sys.executable, "-m", "fsl_wfrm"]
Rows = list[list[str]]

# A child's peak memory starts at its parent's, so a parent that holds nothing starts it.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(os.waitstatus_to_exitcode(status))
"""


def start(options: argparse.Namespace) -> Rows:
    """`predict` of one image, from the command's start to its end."""
    rows = [["File", "Seconds", "Peak memory (MB)"]]
    for model in options.models:
        command = [sys.executable, "-c", _MEASURE, *COMMAND, "predict", model, options.image]
        runs = [subprocess.check_output(command).split() for _ in range(options.repeats)]
        seconds, peak = np.median(np.array(runs, float), axis=0)
        rows.append([model.name, f"{seconds:.2f}", f"{peak / 1e6:.0f}"])
    return rows


class PlainLoop:
    """ONNX Runtime with its own defaults, on one image at a time."""

    def __init__(self, path: Path) -> None:
        require_onnx("This benchmark", "onnxruntime")
        import onnxruntime

        self.session = onnxruntime.InferenceSession(path)
        self.steps = json.loads(self.session.get_modelmeta().custom_metadata_map["preprocessing"])

    def batch(self, path: Path) -> np.ndarray:
        size = (self.steps["image_size"],) * 2
        image = Image.open(path).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        pixels = (np.asarray(image) / 255 - self.steps["mean"]) / self.steps["std"]
        return np.array([pixels.transpose(2, 0, 1)], np.float32)

    def run(self, paths: Sequence[Path]) -> tuple[np.ndarray, float]:
        """The probabilities, and the images a second. Decoding is not timed."""
        batches = [{"images": self.batch(path)} for path in paths]
        self.session.run(None, batches[0])
        began = time.perf_counter()
        rows = [self.session.run(["probabilities"], batch)[0][0] for batch in batches]
        return np.array(rows), len(paths) / (time.perf_counter() - began)


def speed(options: argparse.Namespace) -> Rows:
    """The size and rate of ONNX files, which take turns."""
    paths, loops = _paths(options.images, options.count), [*map(PlainLoop, options.models)]
    rounds = [[loop.run(paths)[1] for loop in loops] for _ in range(options.repeats)]
    rows = [["File", "Size (MB)", "Images a second"]]
    for model, rates in zip(options.models, zip(*rounds, strict=True), strict=True):
        rows.append([model.name, f"{model.stat().st_size / 1e6:.1f}", f"{median(rates):.1f}"])
    return rows


def accuracy(options: argparse.Namespace) -> Rows:
    """For each set, one `instant` model against its int8 export, on the same queries."""
    from fsl_wfrm import FewShotClassifier

    rows = [["Set", "Queries", "Model (%)", "int8 (%)", "Difference", "Same label (%)"]]
    results = {}
    for folder in options.sets:
        draw = random.Random(0)
        classes = sorted({Path(file.name).parent for file in find_images(folder)})
        support, queries = [], []
        for chosen in draw.sample(classes, min(options.way, len(classes))):
            paths = _paths(chosen, options.shot + options.queries)
            support += paths[: options.shot]
            queries += paths[options.shot :]
        model = FewShotClassifier("instant", backbone=options.backbone, image_size=options.size)
        model.fit(support, [str(path.parent) for path in support])
        with tempfile.TemporaryDirectory() as scratch:
            model.export(Path(scratch, "int8.onnx"), int8=True)
            small = OnnxModel.load(Path(scratch, "int8.onnx")).predict(queries)
        own, truth = model.predict(queries), [str(path.parent) for path in queries]
        results[folder.name] = 100.0 * np.array([own == truth, small == truth, own == small])
    results["All"] = np.concatenate(list(results.values()), axis=1)
    for name, (own, small, same) in results.items():
        half = 1.96 * (small - own).std(ddof=1) / len(own) ** 0.5
        difference = f"{(small - own).mean():+.1f} ± {half:.1f}"
        shares = f"{own.mean():.1f}", f"{small.mean():.1f}", difference, f"{same.mean():.1f}"
        rows.append([name, str(len(own)), *shares])
    return rows


@contextmanager
def server(model: Path, *flags: str) -> Iterator[tuple[psutil.Process, int]]:
    """`serve` on a free port of loopback: its process, and the port."""
    command = [*COMMAND, "serve", str(model), "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            for line in process.stderr:
                said += line
                if found := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    break
            else:
                raise RuntimeError(said)
            yield psutil.Process(process.pid), int(found[1])
        finally:
            process.terminate()


def post(port: int, body: bytes, query: str = "") -> tuple[int, dict]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("POST", f"/predict{query}", body)
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def load(options: argparse.Namespace) -> Rows:
    """Rounds of requests from many clients, each checked against a plain loop's answer."""
    paths, loop = _paths(options.images, options.count), PlainLoop(options.model)
    classes = json.loads(loop.session.get_modelmeta().custom_metadata_map["classes"])
    bodies = [path.read_bytes() for path in paths]
    rows = [["Round", "Right", "Wrong", "Lost", "Server (/s)", "Plain loop (/s)", "Memory (MB)"]]
    with server(options.model, "--no-reject") as (process, port):

        def ask(index: int) -> str:
            try:
                status, row = post(port, bodies[index], f"?name={index}")
            except OSError:
                return "lost"
            if status != 200:
                return "lost"
            own = expected[index]
            is_close = abs(row["probability"] - own.max()) < 1e-4
            is_own = (row["path"], row["label"]) == (str(index), classes[own.argmax()])
            return "right" if is_close and is_own else "wrong"

        for number in range(1, options.repeats + 1):
            expected, plain = loop.run(paths)
            began = time.perf_counter()
            with ThreadPoolExecutor(options.clients) as clients:
                counts = Counter(clients.map(ask, range(len(paths))))
            rate, memory = len(paths) / (time.perf_counter() - began), process.memory_info().rss
            outcomes = [str(counts[outcome]) for outcome in ("right", "wrong", "lost")]
            figures = [f"{rate:.1f}", f"{plain:.1f}", f"{memory / 1e6:.0f}"]
            rows.append([str(number), *outcomes, *figures])
    return rows


def _paths(folder: Path, count: int) -> list[Path]:
    paths = [Path(file.name) for file in find_images(folder)]
    return random.Random(0).sample(paths, min(count, len(paths)))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands, parsers = parser.add_subparsers(required=True), {}
    for task in (start, speed, accuracy, load):
        parsers[task] = commands.add_parser(task.__name__, help=task.__doc__)
        parsers[task].set_defaults(task=task)
    parsers[start].add_argument("image", type=Path)
    for task, count in ((speed, 20), (load, 100)):
        parsers[task].add_argument("images", type=Path, help="A folder of ordinary photographs.")
        parsers[task].add_argument("--count", type=int, default=count)
    for task in (start, speed):
        parsers[task].add_argument("models", type=Path, nargs="+")
    for task in (start, speed, load):
        parsers[task].add_argument("--repeats", type=int, default=3)
    parsers[load].add_argument("model", type=Path)
    parsers[load].add_argument("--clients", type=int, default=32)
    parsers[accuracy].add_argument("sets", type=Path, nargs="+")
    parsers[accuracy].add_argument("--backbone", default="dinov2-small")
    for flag, default in (("--size", 112), ("--way", 20), ("--shot", 5), ("--queries", 25)):
        parsers[accuracy].add_argument(flag, type=int, default=default)
    options = parser.parse_args(arguments)
    print(markdown(options.task(options), left=1))


if __name__ == "__main__":
    main()
