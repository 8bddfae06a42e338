"""The routes of `label`, and the command that serves them."""

import _thread
import io
import re
import signal
import time
import webbrowser
from pathlib import Path

import httpx
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from fsl_wfrm import FewShotClassifier
from fsl_wfrm.fewshot.labelling.worker import Worker
from fsl_wfrm.web.label_routes import make_app
from tests.helpers import picture

ORIGIN = "http://127.0.0.1:8123"


@pytest.fixture
def project(launch, folder):
    picture(0, 99, size=(2000, 1000)).save(folder / "ant/large.png")
    (folder / "broken.png").write_text("not an image")
    (folder / "notes.txt").write_text("private")
    return launch()


@pytest.fixture
def client(project):
    return TestClient(make_app(Worker(project), "secret"), base_url=f"{ORIGIN}/secret/")


def act(client, action, revision, **fields):
    return client.post("actions", json={"action": action, "revision": revision, **fields})


@pytest.mark.parametrize(
    ("token", "headers"),
    [
        ("", {}),
        ("/secre", {}),
        ("/secrets", {}),
        ("/secret", {"Host": "elsewhere.example:8123"}),
        ("/secret", {"Host": "localhost.example"}),
        ("/secret", {"Origin": "http://elsewhere.example"}),
        ("/secret", {"Origin": "http://127.0.0.1:8124"}),
        ("/secret", {"Origin": "null"}),
    ],
)
def test_it_refuses_a_wrong_token_host_or_origin(client, project, token, headers):
    project.prepare()
    for path in ("", "state", "images/0/small", "labels.csv", "static/main.js"):
        assert client.get(path, headers={"Origin": ORIGIN}).status_code == 200
        refused = client.get(f"{ORIGIN}{token}/{path}", headers=headers)
        assert (refused.status_code, "secret" in refused.text) == (403, False)
    body = {"action": "skip", "revision": 0, "images": [0]}
    assert client.post(f"{ORIGIN}{token}/actions", json=body, headers=headers).status_code == 403
    assert project.journal.revision == 0


def test_it_serves_only_the_pools_images_by_their_numbers(client, project):
    assert client.get("images/0/small").status_code == 503
    project.encode()
    large, broken = (project.pool.positions[name] for name in ("ant/large.png", "broken.png"))
    for size, width in (("small", 320), ("large", 1280), ("full", 2000)):
        answer = client.get(f"images/{large}/{size}")
        assert Image.open(io.BytesIO(answer.content)).size == (width, width // 2)
    assert answer.headers["cross-origin-resource-policy"] == "same-origin"
    for name, status in {-1: 404, 47: 404, "notes.txt": 422, broken: 400}.items():
        assert client.get(f"images/{name}/full").status_code == status
    assert client.get("static/%2e%2e/%2e%2e/label.py").status_code == 404
    assert [row["name"] for row in client.get("problems").json()] == ["broken.png"]


def test_a_tab_cannot_write_over_what_it_has_not_seen(client, project):
    assert act(client, "label", 0, images=[0], name="a", is_new=True).json()["revision"] == 1
    assert act(client, "label", 0, images=[1], name="a").status_code == 200
    assert act(client, "rename", 2, name="a", to="b").status_code == 200
    assert act(client, "skip", 0, images=[2, 0]).status_code == 409
    assert act(client, "label", 2, images=[2], name="a").status_code == 409
    assert act(client, "undo", 2).status_code == 409
    assert project.labels == dict.fromkeys(project.pool.names[:2], "b")


def test_images_to_check_come_without_a_guess(client, project):
    project.encode()
    project.label("ant/00.png", "ant")
    project.label("bee/00.png", "bee")
    assert all(card["guess"] for card in client.get("suggestions").json()["images"])
    cards = client.get("to-check").json()["images"]
    assert [(card["guess"], card["probability"]) for card in cards] == [(None, None)] * 2


def test_files_that_need_a_model_say_so(client):
    for name in ("predictions.csv", "model.safetensors", "model.onnx"):
        assert "no model yet" in client.get(name).json()["detail"]


def test_the_command_opens_a_private_address_and_saves_the_model_as_it_stops(
    cli, folder, tiny_backbone, tmp_path, monkeypatch
):
    def browse(uri):
        try:
            opener = Path(uri.removeprefix("file://"))
            (url,) = re.findall(r'href="(.*?)"', opener.read_text())
            seen.update(mode=opener.stat().st_mode & 0o777, url=url)
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                while (state := client.get("state").json())["left"]:
                    time.sleep(0.05)
                act(client, "merge", state["revision"], name="cow", to="bee")
        finally:
            _thread.interrupt_main(signal.SIGTERM)

    seen, out = {}, tmp_path / "project"
    monkeypatch.setattr(webbrowser, "open", browse)
    tiny = "--backbone", tiny_backbone, "--image-size", 32
    outcome = cli("label", folder, "--out", out, "--labels", folder, *tiny)
    assert (outcome.status, outcome.out, seen["mode"]) == (0, seen["url"] + "\n", 0o600)
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", seen["url"])
    assert list(FewShotClassifier.load(out / "model.safetensors").classes_) == ["ant", "bee"]
    assert not (out / "open.html").exists()
