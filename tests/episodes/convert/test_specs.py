import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fsl_wfrm import InputError
from fsl_wfrm.episodes.convert import specs
from fsl_wfrm.episodes.convert.specs import Specs
from fsl_wfrm.images.classfolders import SPLITS
from tests.helpers import shared

PUBLISHED = {
    "ilsvrc_2012": ([712, 158, 130], 1_280_764),
    "omniglot": ([883, 81, 659], 32_460),
    "aircraft": ([70, 15, 15], 10_000),
    "cu_birds": ([140, 30, 30], 11_788),
    "dtd": ([33, 7, 7], 5_640),
    "quickdraw": ([241, 52, 52], 50_426_266),
    "fungi": ([994, 200, 200], 89_760),
    "vgg_flower": ([71, 15, 16], 8_189),
    "traffic_sign": ([0, 0, 43], 39_209),
    "mscoco": ([0, 40, 40], 860_001),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a copy of the official files on loopback. Gives its folder and the paths asked for."""
    folder, requests = tmp_path / "served", []
    (folder / "dataset_specs").mkdir(parents=True)
    for path in shared("meta-dataset").glob("d*/*"):
        shutil.copyfile(
            path, folder / ("dataset_specs" if path.suffix == ".json" else "") / path.name
        )

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("FSL_WFRM_SPECS_URL", f"http://127.0.0.1:{http.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(specs, "cache_folder", lambda: tmp_path / "cache")
        yield folder, requests
        http.shutdown()


def test_every_spec_is_downloaded_once_and_has_the_published_counts(server):
    for _ in range(2):
        for name, counts in PUBLISHED.items():
            spec = Specs().dataset(name)
            assert ([len(spec.class_ids(split)) for split in SPLITS], spec.starts[-1]) == counts
            assert not spec.caveats
        assert len(Specs().imagenet_duplicates()) == 403
        assert len(Specs().dataset("ilsvrc_2012_v2").class_ids("train")) == 1000
    assert len(server[1]) == len(specs.SHA256)


def test_a_changed_download_is_refused_and_a_damaged_cache_replaced(server, tmp_path):
    with (server[0] / "dataset_specs/fungi_dataset_spec.json").open("a") as file:
        file.write(" ")
    with pytest.raises(InputError, match=r"SHA256 hash .* does not match.*--specs"):
        Specs().dataset("fungi")
    assert not any((tmp_path / "cache").iterdir())
    expected = Specs().dataset("dtd")
    (tmp_path / "cache/dtd_dataset_spec.json").write_text("{")
    assert Specs().dataset("dtd") == expected


def test_a_clone_needs_no_download(server, tmp_path):
    shutil.copytree(server[0], tmp_path / "clone/meta_dataset/dataset_conversion")
    assert len(Specs(tmp_path / "clone").imagenet_duplicates()) == 403
    assert Specs(tmp_path / "clone").dataset("dtd").classes[0].name == "chequered"
    assert server[1] == []


def test_specs_that_cannot_be_had(tmp_path):
    with pytest.raises(InputError, match=r"Cannot download dtd_dataset_spec\.json.*--specs"):
        Specs().dataset("dtd")
    with pytest.raises(InputError, match="has no dataset_specs/dtd"):
        Specs(tmp_path).dataset("dtd")
