"""Repositories, from a mock of the Hub on loopback and a cache of the test's own."""

import hashlib
import itertools
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from fsl_wfrm import FewShotClassifier, InputError
from fsl_wfrm.backbones import load_backbone, loading
from fsl_wfrm.model.file import ModelFile
from tests.backbones.families import SIZE, VIT, save_family
from tests.helpers import picture, randomise, save_timm_folder

QUERIES = [picture(label, 9) for label in range(3)]


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.revisions, self.gated, self.requests = root, {}, set(), []
        self.numbers = itertools.count(0xABC)

    def publish(self, name, save):
        """Moves the main branch to a new commit, whose files `save` writes."""
        commit = f"{next(self.numbers):040x}"
        (self.root / commit).mkdir()
        save(self.root / commit)
        self.revisions |= {(name, "main"): commit, (name, commit): commit}
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        hub = self.server
        hub.requests.append(self.path)
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        commit = hub.revisions.get((name, revision))
        if name in hub.gated:
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if (name, "main") not in hub.revisions:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not (hub.root / commit / file).exists():
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (hub.root / commit / file).read_bytes()
        etag = f'"{hashlib.sha256(content).hexdigest()}"'
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": etag}, content)

    def answer(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        # Each load is to be as in a new process.
        monkeypatch.setattr(loading, "_downloaded", loading._downloaded.__wrapped__)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # The fixture puts it back.


def vit(seed=0, **options):
    model = randomise(hf.ViTModel(hf.ViTConfig(**VIT)), seed)
    return lambda folder: model.save_pretrained(folder, **options)


def nudged(save):
    def save_nudged(folder):
        save(folder)
        (path,) = folder.glob("*.safetensors")
        save_file({key: value * 2 for key, value in load_file(path).items()}, path)

    return save_nudged


def as_bin(save):
    def save_bin(folder):
        save(folder)
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()

    return save_bin


def family(name):
    return lambda folder: save_family(name, folder)


def by_name(folder):
    save_file(
        randomise(timm.create_model("test_resnet")).state_dict(), folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("name", "repository", "save"),
    [
        ("us/net", "us/net", vit()),
        ("us/net", "us/net", family("resnet")),
        ("us/net", "us/net", family("open-clip")),
        ("us/net", "us/net", lambda folder: save_timm_folder(folder, "test_resnet")),
        ("test_resnet", "timm/test_resnet.r160_in1k", by_name),
    ],
)
def test_a_model_outlives_a_change_to_its_repository(
    name, repository, save, hub, tiny, toy_images, tmp_path
):
    first = hub.publish(repository, save)
    classifier = tiny(method="protonet", backbone=name, steps=None, lr=None).fit(toy_images)
    expected, original = classifier.predict_proba(QUERIES), load_backbone(name, SIZE).fingerprint()
    classifier.save(tmp_path / "m")
    assert ModelFile.read(tmp_path / "m").description["backbone"]["commit"] == first

    hub.publish(repository, nudged(save))
    shutil.rmtree(tmp_path / "cache")  # As on another machine.
    assert load_backbone(name, SIZE).fingerprint() != original
    loaded = FewShotClassifier.load(tmp_path / "m")
    assert np.array_equal(loaded.predict_proba(QUERIES), expected)
    assert load_backbone(f"{name}@revision={first}", SIZE).fingerprint() == original
    loaded.save(tmp_path / "again")

    hub.requests.clear()
    FewShotClassifier.load(tmp_path / "again")
    assert hub.requests == []
    go_offline()
    loaded = FewShotClassifier.load(tmp_path / "again")
    assert np.array_equal(loaded.predict_proba(QUERIES), expected)


def test_a_commit_that_is_gone_matters_only_if_the_weights_are(hub, tiny, toy_images, tmp_path):
    first = hub.publish("us/net", vit())
    tiny(backbone="us/net").fit(toy_images).save(tmp_path / "m")
    shutil.rmtree(tmp_path / "cache")
    hub.publish("us/net", vit())
    del hub.revisions["us/net", first]
    assert len(FewShotClassifier.load(tmp_path / "m").predict(QUERIES)) == 3
    hub.publish("us/net", vit(seed=1))
    with pytest.raises(InputError, match=f"different backbone.*at commit {first}"):
        FewShotClassifier.load(tmp_path / "m")


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, tiny_backbone):
    first = hub.publish("us/net", vit())
    hub.revisions["us/net", "1.10"] = first  # It must not be read as a number.
    second = hub.publish("us/net", vit(seed=1))
    assert load_backbone("us/net@revision=1.10", SIZE).commit == first
    assert load_backbone("us/net", SIZE).commit == second
    with pytest.raises(InputError, match="no such revision"):
        load_backbone("us/net@revision=v9", SIZE)
    with pytest.raises(InputError, match="Leave out @revision"):
        load_backbone(f"{tiny_backbone}@revision=main", SIZE)


@pytest.mark.parametrize(
    "save",
    [
        vit(),
        as_bin(vit()),
        vit(max_shard_size="20KB"),
        as_bin(family("resnet")),
        as_bin(family("timm-resnet")),
        family("open-clip"),
    ],
)
def test_what_has_loaded_once_loads_offline(save, hub):
    commit = hub.publish("us/net", save)
    local, online = load_backbone(hub.root / commit, SIZE), load_backbone("us/net", SIZE)
    go_offline()
    for found in (online, load_backbone("us/net", SIZE)):
        assert (found.fingerprint(), found.conventions) == (local.fingerprint(), local.conventions)
        assert found.commit == commit


def test_a_cache_with_no_record_of_absent_files_is_used_but_pixels_are_not_guessed(hub, tmp_path):
    """`hf download` leaves such a cache."""
    hub.publish("us/clip", family("open-clip")), hub.publish("us/vit", as_bin(vit()))
    expected, _ = load_backbone("us/clip", SIZE), load_backbone("us/vit", SIZE)
    for record in list(tmp_path.glob("cache/*/.no_exist")):
        shutil.rmtree(record)
    go_offline()
    assert load_backbone("us/clip", SIZE).fingerprint() == expected.fingerprint()
    with pytest.raises(InputError, match=r"HF_HUB_OFFLINE.*lacks preprocessor_config\.json"):
        load_backbone("us/vit", SIZE)


@pytest.mark.parametrize("name", ["us/net", "test_resnet"])
def test_a_gated_repository_asks_for_its_licence_and_a_login(name, hub):
    hub.gated |= {"us/net", "timm/test_resnet.r160_in1k"}
    with pytest.raises(InputError, match=r"gated.*licence.*hf auth login") as error:
        load_backbone(name, SIZE)
    assert "network" not in str(error.value)


def test_an_unknown_or_impossible_repository_is_refused(hub):
    with pytest.raises(InputError, match="If the repository is private"):
        load_backbone("us/absent", SIZE)
    with pytest.raises(InputError, match="Check the name"):
        load_backbone("us/no such name", SIZE)
