"""A stated range and bands travel with a model, which then treats deep files as their twins."""

from contextlib import ExitStack

import numpy as np
import pytest

from fsl_wfrm import DGModel, FewShotClassifier
from fsl_wfrm.dg.domains.layouts import read_domains
from fsl_wfrm.dg.domains.loading import settled, with_stores
from fsl_wfrm.episodes import Store
from fsl_wfrm.episodes.convert import convert
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import read_pixels, with_one_scale
from tests.dg.helpers import flags
from tests.helpers import DATA, picture

tifffile = pytest.importorskip("tifffile")

STATED = {"pixel_range": (0, 1020), "bands": (5, 4, 3)}
FLAGS = ("--pixel-range", "0,1020", "--bands", "5,4,3")


def write_twins(root, count=2):
    """Ten-bit files of five bands in root/deep, and what they stand for in root/plain."""
    for label, index in np.ndindex(2, count):
        image, name = picture(label, 100 * count + index), f"{label}/{index}"
        for kind in ("deep", "plain"):
            (root / kind / str(label)).mkdir(parents=True, exist_ok=True)
        image.save(root / "plain" / f"{name}.png")
        values = np.pad(np.asarray(image, "u2")[..., ::-1] * 4, [(0, 0), (0, 0), (2, 0)])
        layout = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(root / "deep" / f"{name}.tif", values, **layout)
    return root / "deep", root / "plain"


def test_a_saved_classifier_reads_as_it_was_told(tiny_backbone, tmp_path):
    deep, plain = write_twins(tmp_path)
    settings = {"method": "protonet", "backbone": tiny_backbone, "image_size": 32}
    FewShotClassifier(**settings, **STATED).fit(deep).save(tmp_path / "m.safetensors")
    loaded = FewShotClassifier.load(tmp_path / "m.safetensors")
    assert (loaded.pixel_range, loaded.bands) == tuple(STATED.values())
    twin = FewShotClassifier(**settings).fit(plain)
    np.testing.assert_array_equal(loaded.predict_proba(deep), twin.predict_proba(plain))


def test_export_replaces_no_image(cli, tmp_path):
    picture(0, 0).save(tmp_path / "a.png")
    cli("export", tmp_path / "m.safetensors", tmp_path / "a.png").assert_refused("not an ONNX")


def test_dg_trains_as_on_the_twins_and_takes_the_flags_from_stores(cli, tmp_path):
    twins = [write_twins(tmp_path / name, count) for name, count in (("a", 8), ("b", 9))]
    deep = [convert(d, tmp_path / f"{d.parent.name}.h5", **STATED) for d, _ in twins]
    plain = [convert(p, tmp_path / "plain" / f"{p.parent.name}.h5") for _, p in twins]
    folders = [d.rename(d.with_name(d.parent.name)) for d, _ in twins]
    results = []
    for name, data in (("plain", plain), ("stores", deep), ("flags", [*folders, *FLAGS])):
        out = tmp_path / "runs" / name
        assert cli("dg", *data, *flags(target="a", steps=2), "--out", out).status == 0
        (path,) = out.rglob("*.safetensors")
        images = twins[0][1] if name == "plain" else folders[0]
        results.append(DGModel.load(path).predict_proba(images))
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


def test_one_flag_leaves_a_stores_other_setting_in_force(tmp_path):
    deep, _ = write_twins(tmp_path)
    paths = [convert(deep, tmp_path / "a.h5", **STATED), deep]
    assert with_stores(Decoding(bands=(1,)), paths) == Decoding((0, 1020), (1,))
    assert with_stores(Decoding((0, 9)), paths) == Decoding((0, 9), (5, 4, 3))


def test_fit_keeps_the_flags_and_a_stored_model_still_has_them(cli, tiny_backbone, tmp_path):
    deep, _ = write_twins(tmp_path)
    out, backbone = tmp_path / "m.safetensors", ("--backbone", tiny_backbone)
    command = ("fit", deep, "--out", out, "--method", "protonet", "--image-size", 32, *backbone)
    cli(*command).assert_refused("5 bands, so choose up to three with --bands")
    assert cli(*command, *FLAGS).status == 0
    for model in (out, DATA / "v5/ranged.safetensors"):
        result = cli("predict", model, deep, *backbone)
        assert (result.status, "sliver" in result.err) == (0, False)
        loaded = FewShotClassifier.load(model, backbone=tiny_backbone)
        assert (loaded.pixel_range, loaded.bands) == tuple(STATED.values())


def write_int16(root):
    """A class whose values fit in 8 bits, and one whose values do not."""
    for name, top in (("dim", 200), ("bright", 200 * 257)):
        (root / name).mkdir(parents=True)
        for index in range(3):
            values = np.asarray(picture(0, index).convert("L")) / 255 * top / 2
            tifffile.imwrite(root / name / f"{index}.tif", values.astype("i2"))
    return root


def test_one_scale_serves_a_store_and_its_domains(tmp_path, caplog):
    root = write_int16(tmp_path / "cells")
    with Store(convert(root, tmp_path / "s.h5")) as store:
        assert [np.max(store.image(i)) > 1 for i in range(6)] == [True] * 3 + [False] * 3
    assert "White is" not in caplog.text
    with ExitStack() as stack:
        domains = read_domains([root, tmp_path / "s.h5"], stack)
        assert settled(Decoding(), domains).integer_white == 65535


def test_one_scale_serves_a_support_set_and_is_kept_with_its_model(tiny, tmp_path):
    root = write_int16(tmp_path / "cells")
    tiny(keep_images=True).fit(root).save(tmp_path / "m.safetensors")
    loaded = FewShotClassifier.load(tmp_path / "m.safetensors")
    stated = tiny(pixel_range=(0, 65535)).fit(root)
    for _ in range(2):
        np.testing.assert_array_equal(
            loaded.transform(root / "dim"), stated.transform(root / "dim")
        )
        loaded.partial_fit(sorted(root.glob("dim/*")), ["dim"] * 3)


def test_one_scale_serves_a_dataset_that_is_read_as_it_comes(tiny, tmp_path):
    root = write_int16(tmp_path / "cells")
    rows = [{"image": path, "label": path.parent.name} for path in root.glob("*/*")]
    np.testing.assert_array_equal(
        tiny().fit(rows).predict_proba(root),
        tiny(pixel_range=(0, 65535)).fit(rows).predict_proba(root),
    )


def test_an_image_beyond_the_kept_scale_is_refused(tmp_path):
    root = write_int16(tmp_path)
    decoding = with_one_scale(Decoding(), sorted(root.glob("dim/*")))
    ((_, pixels),) = read_pixels([root / "bright/0.tif"], 8, decoding)
    assert "outside 0 to 255" in pixels.reason


def test_stored_stores_keep_their_pixels():
    """Each holds int16 images of 200 and 25700, and white ink, a quarter of a transparent one."""
    for version, means in ((1, [200, 100, 255]), (6, [1, 100, 63.75])):
        with Store(DATA / f"v6/int16-format-{version}.h5") as store:
            assert store.format_version == version
            assert [np.mean(store.image(i)) for i in range(3)] == means
