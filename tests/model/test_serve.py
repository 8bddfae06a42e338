"""The server, on loopback."""

import http.client
import json
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvicorn

from benchmarks import ship
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.model.opening import open_model
from fsl_wfrm.model.service import Service
from fsl_wfrm.web import hosting, serving
from tests.helpers import encoded, picture, write_classes
from tests.model.test_onnx import ALL, assert_same_rows

PHOTO = encoded(picture(0, 0))


@contextmanager
def served(path, capacity=64, max_bytes=10**6):
    """A client of the application, which runs in a thread, and the model's runner."""
    model = open_model(path)
    runner = model._predictor()
    app = serving.application(
        Service(runner, capacity), model._fitted().classes, model.reject, 1, max_bytes
    )
    server, listener = uvicorn.Server(uvicorn.Config(app, log_config=None)), listen()
    thread = threading.Thread(target=server.run, args=([listener],))
    thread.start()
    try:
        with httpx.Client(
            base_url=hosting.address(listener), trust_env=False, timeout=30
        ) as client:
            yield client, runner
    finally:
        server.should_exit = True
        thread.join()


def listen():
    return hosting.listen("127.0.0.1", 0)


def ask(client, row):
    query = {"name": row["path"], "top_k": 3}
    return client.post("/predict", content=Path(row["path"]).read_bytes(), params=query).json()


def wait_for_queue(client, length):
    deadline = time.monotonic() + 20
    while client.get("/health").json()["queued"] != length:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("name", ["birds.safetensors", "birds.onnx"])
@pytest.mark.parametrize(("model", "images"), [("shipped", "plain"), ("scientific", "bands")])
def test_it_answers_with_the_rows_of_predict(cli, name, model, images, awkward, request):
    root = request.getfixturevalue(model)
    expected = cli("predict", root / "birds.safetensors", awkward / images, *ALL).json()
    with served(root / name) as (client, _), ThreadPoolExecutor(8) as clients:
        answers = list(clients.map(partial(ask, client), expected))
    assert_same_rows(answers, expected)
    assert [list(row) for row in answers] == [list(row) for row in expected]


def test_int8_rejects_what_its_model_does_and_is_served_as_it_predicts(
    cli, scientific, awkward, tmp_path
):
    path = tmp_path / "small.onnx"
    cli("export", scientific / "birds.safetensors", path, "--int8")
    expected = cli("predict", path, awkward / "bands", *ALL).json()
    assert [row["label"] for row in expected] == [3, 7, None]
    with served(path) as (client, _), ThreadPoolExecutor(3) as clients:
        answers = list(clients.map(partial(ask, client), expected))
    assert_same_rows(answers, expected)


def test_bad_bodies_are_refused_by_cause_and_keep_no_place(shipped, monkeypatch):
    monkeypatch.setattr(serving, "SECONDS_TO_SEND", 1)
    with served(shipped / "birds.onnx", capacity=1, max_bytes=10**4) as (client, _):
        for request, status, cause in (
            ({"content": b""}, 400, "empty"),
            ({"content": b"hello"}, 400, "not an image"),
            ({"content": PHOTO[:500]}, 400, "truncated"),
            ({"content": bytes(10**6)}, 413, "0.01 MB"),
            ({"content": iter([bytes(6000)] * 3)}, 413, "0.01 MB"),
            ({"files": {"file": PHOTO}}, 415, "--data-binary"),
            ({"content": PHOTO, "params": {"top_k": 0}}, 422, "top_k"),
        ):
            response = client.post("/predict", **request)
            assert (response.status_code, cause in response.text) == (status, True), response.text
        # Neither body is ever sent.
        for length, status in ((10**12, b"413"), (100, b"408")):
            with socket.create_connection(("127.0.0.1", client.base_url.port), 20) as stalled:
                head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {length}\r\n\r\n"
                stalled.sendall(head.encode())
                assert stalled.recv(100).split()[1] == status
        assert client.post("/predict", content=PHOTO).json()["label"] == "cat"


@pytest.mark.parametrize(("capacity", "size", "status"), [(1, 3 * 10**7, 413), (0, 10**7, 503)])
def test_a_client_that_sends_its_whole_body_and_closes_learns_the_cause(
    shipped, capacity, size, status
):
    """As urllib and many proxies do."""
    with served(shipped / "birds.onnx", capacity, max_bytes=10**7) as (client, _):
        connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=30)
        connection.request("POST", "/predict", bytes(size), {"Connection": "close"})
        with connection.getresponse() as response:
            assert (response.status, list(json.load(response))) == (status, ["detail"])


def test_an_overload_is_turned_away_at_once_and_the_queue_is_answered(shipped):
    with served(shipped / "birds.onnx", capacity=3) as (client, runner):
        gate, run = threading.Event(), runner.run
        runner.run = lambda pixels: gate.wait(30) and run(pixels)
        with ThreadPoolExecutor(3) as clients:
            bodies = [encoded(picture(label, 0, noise=0)) for label in range(3)]
            queued = [clients.submit(client.post, "/predict", content=body) for body in bodies]
            wait_for_queue(client, 3)
            refused = client.post("/predict", content=PHOTO)
            gate.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert [future.result().json()["label"] for future in queued] == ["cat", "dog", "élan"]


def test_a_failure_of_the_model_is_answered_and_the_next_request_too(shipped):
    def diverge(pixels):
        raise DivergenceError("Not finite.")

    with served(shipped / "birds.onnx") as (client, runner):
        run, runner.run = runner.run, diverge
        failed = client.post("/predict", content=PHOTO)
        assert (failed.status_code, failed.json()) == (500, {"detail": "Not finite."})
        runner.run = run
        assert client.post("/predict", content=PHOTO).status_code == 200


def test_the_description_loads_only_from_the_server(shipped):
    with served(shipped / "birds.onnx") as (client, _):
        page = client.get("/", follow_redirects=True).text
        links = re.findall(r'(?:src|href)="(.*?)"', page)
        assert len(links) >= 2
        for link in links:
            assert re.match(r"/\w", link)
            assert client.get(link).status_code == 200
        schema = client.get("/openapi.json").json()
        assert set(schema["paths"]) == {"/predict", "/health"}
        row = client.post("/predict?top_k=2", content=PHOTO).json()
        assert set(row) < set(schema["components"]["schemas"]["Row"]["properties"])


def test_the_command_loses_and_confuses_no_answer_among_32_clients(shipped, tmp_path, capsys):
    images = write_classes(tmp_path, dict.fromkeys("abcd", 50))
    ship.main(["load", str(images), str(shipped / "birds.onnx"), "--count", "200"])
    rounds = [re.findall(r"[\d.]+", line) for line in capsys.readouterr().out.splitlines()[2:]]
    table = np.array(rounds, float)
    assert table[:, 1:4].tolist() == [[200, 0, 0]] * 3
    assert table[-1, -1] < 1.15 * table[0, -1]  # Memory.


def test_the_command_passes_on_its_flags_and_the_exported_reject(scientific, awkward):
    flags = "--top-k", "2", "--max-megabytes", "0.1"
    with ship.server(scientific / "birds.onnx", *flags) as (process, port):
        status, row = ship.post(port, (awkward / "bands/2.tif").read_bytes())
        assert (status, row["label"], len(row["top"])) == (200, None, 2), json.dumps(row)
        assert ship.post(port, bytes(100_001))[0] == 413
        assert {link.laddr.ip for link in process.net_connections()} == {"127.0.0.1"}


def test_mistakes(cli, shipped, monkeypatch):
    model = shipped / "birds.onnx"
    with listen() as taken:
        cli("serve", model, "--port", taken.getsockname()[1]).assert_refused("another --port")
    cli("serve", model, "--port", 70000).assert_refused("--port")
    cli("serve", model, "--queue", 0).assert_refused("--queue")
    cli("serve", shipped / "absent.onnx", "--port", 0).assert_refused("does not exist")
    monkeypatch.setitem(sys.modules, "fastapi", None)
    cli("serve", model).assert_refused("needs fastapi", "`web` extra")
