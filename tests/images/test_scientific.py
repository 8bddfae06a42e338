"""Deep, planar and many-band files read as their 8-bit twins, or say what to state."""

import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, PngImagePlugin

from fsl_wfrm import InputError
from fsl_wfrm.fewshot.fitting import support as supportset
from fsl_wfrm.fewshot.fitting.support import SupportSet
from fsl_wfrm.images.decoding import UnreadableImage, decode
from fsl_wfrm.images.options import Decoding
from fsl_wfrm.images.pixels import read_pixels
from tests.helpers import encoded, picture

tifffile = pytest.importorskip("tifffile")
imagecodecs = pytest.importorskip("imagecodecs")
pytestmark = pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")

BANDS = np.random.RandomState(0).randint(0, 256, (24, 32, 6)).astype(np.uint8)
RGB, GREY = BANDS[..., :3].copy(), BANDS[..., :1].repeat(3, axis=2)


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def read(data, *options, **keywords):
    return np.asarray(decode(data, "x", Decoding.of(*options, **keywords)))


def deepened(levels, white, dtype="u2", black=0):
    values = black + levels / 255 * (white - black)
    return (values if np.dtype(dtype).kind == "f" else np.rint(values)).astype(dtype)


DEPTHS = [("u1", 255), ("u2", 65535), ("u4", 2**32 - 1), ("u8", 255), ("i4", 65535), ("i2", 255)]
DEPTHS += [("f2", 1), ("f4", 1), ("f8", 1)]


def random_tiff(random):
    """A file, the levels that it stands for, the range that must be stated, and its alpha."""

    def pick(*choices):
        return choices[random.randint(len(choices))]

    count, (dtype, white), black = pick(1, 1, 2, 3, 3, 4, 5, 6), pick(*DEPTHS), 0
    if off_scale := random.rand() < 0.3:
        dtype, black, white = pick(("i2", -1000, 3000), ("f4", -1, 1), ("f8", 270, 310))
    options = {"byteorder": pick("<", ">"), "bigtiff": pick(False, True)}
    options |= pick({}, {"tile": (16, 16)}, {"rowsperstrip": 5})
    options["compression"] = pick(None, None, "zlib", "lzw", "packbits", "zstd", "lzma")
    if options["compression"] in ("zlib", "lzw") and dtype != "u8":
        options["predictor"] = pick(None, True)
    levels = BANDS[..., :count]
    values = deepened(levels, white, dtype, black)
    layout, alpha = pick("contig", "separate", "default first", "default last", "ome"), False
    if count == 1:
        values, options["photometric"] = values[..., 0], pick("minisblack", "miniswhite")
        levels = 255 - levels if options["photometric"] == "miniswhite" else levels
    elif layout in ("contig", "separate"):
        options["photometric"] = pick("rgb", "minisblack") if count in (3, 4) else "minisblack"
        options["planarconfig"] = layout
        alpha = count == 4 and options["photometric"] == "rgb"
    elif layout == "ome":
        options |= {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}}
        if dtype in ("f2", "u8"):  # OME has no such types.
            return random_tiff(random)
    else:
        options.pop("tile", None)
        alpha = count == 4
    if count > 1 and layout in ("separate", "default first", "ome"):
        values = np.moveaxis(values, 2, 0)
    return tiff(values, **options), levels, (black, white) if off_scale else None, alpha


@pytest.mark.parametrize("seed", range(8))
def test_any_tiff_equals_its_8_bit_twin_or_says_what_to_state(seed):
    random, unasked = np.random.RandomState(seed), 0
    for _ in range(50):
        data, levels, ends, alpha = random_tiff(random)
        count = levels.shape[2]
        twin = levels[..., :3] if count == 3 or alpha else levels[..., 0]
        try:
            pixels = read(data)
        except UnreadableImage as error:
            assert ("--pixel-range" in error.reason and ends) or (  # noqa: PT017
                f"{count} bands, so choose" in error.reason and count > 1
            )
        else:
            assert ends is None
            assert count <= 3 or alpha
            np.testing.assert_array_equal(pixels, read(encoded(Image.fromarray(twin))))
            if alpha:  # tifffile's tag, which older models and stores believe.
                as_tagged = read(encoded(Image.fromarray(levels)))
                np.testing.assert_array_equal(read(data, always_on_white=True), as_tagged)
            unasked += 1
        chosen = random.randint(count, size=3)
        np.testing.assert_array_equal(read(data, ends, chosen + 1), levels[..., chosen])
    assert unasked > 5


def test_tifffiles_default_for_three_planes():
    assert (read(tiff(np.moveaxis(deepened(RGB, 65535), 2, 0))) == RGB).all()


def test_16_bit_colour_keeps_its_high_byte_in_every_layout():
    values = np.random.RandomState(0).randint(0, 65536, (8, 9, 3)).astype("u2")
    pillows = np.asarray(Image.open(io.BytesIO(tiff(values))))
    assert (read(tiff(values)) == pillows).all()
    assert (read(tiff(np.moveaxis(values, 2, 0))) == pillows).all()


def with_chunk(png, kind, body):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return png[:33] + chunk + png[33:]


def netpbm(values, maximum):
    head = f"P{5 if values.ndim == 2 else 6}\n32 24\n{maximum}\n"
    return head.encode() + values.astype(">u2").tobytes()


def sbit(values, bits):
    return with_chunk(imagecodecs.png_encode(values), b"sBIT", bytes([bits] * values[0, 0].size))


DECLARING = {
    "MaxSampleValue": lambda v: tiff(v, extratags=[(281, "H", 1, 4095)]),
    "OME": lambda v: tiff(v, ome=True, metadata={"SignificantBits": 12}),
    "sBIT": lambda v: sbit(v, 12),
    "Netpbm": lambda v: netpbm(v, 4095),
    "JPEG 2000": lambda v: imagecodecs.jpeg2k_encode(v, bitspersample=12, reversible=True),
}
SILENT = {
    "TIFF": tiff,
    "PNG": imagecodecs.png_encode,
    "16-bit Netpbm": lambda v: netpbm(v, 65535),
    "16-bit JPEG 2000": lambda v: imagecodecs.jpeg2k_encode(v, reversible=True),
}


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize("kind", DECLARING | SILENT)
def test_twelve_bits_are_declared_or_stated_or_warned_of(kind, colour, tmp_path, caplog):
    twin = RGB.clip(0, 254) if colour else GREY
    data = (DECLARING | SILENT)[kind](deepened(twin if colour else twin[..., 0], 4095))
    assert (read(data, "0,4095") == twin).all()
    (tmp_path / "x").write_bytes(data)
    list(read_pixels([tmp_path / "x"], 8))
    assert ("sliver" in caplog.text) == (kind in SILENT)
    if kind in DECLARING:
        assert np.abs(read(data).astype(int) - twin).max() <= 1


def test_packed_twelve_bits():
    pairs = deepened(GREY[..., 0], 4095).astype(int).reshape(-1, 2)
    packed = b"".join((int(a) << 12 | int(b)).to_bytes(3, "big") for a, b in pairs)
    data = tiff(np.frombuffer(packed.ljust(24 * 32 * 2), "<u2").reshape(24, 32))
    sixteen, twelve = (struct.pack("<HHII", 258, 3, 1, bits) for bits in (16, 12))
    assert (read(data.replace(sixteen, twelve)) == GREY).all()


def test_a_dark_png_that_follows_the_standard_is_not_brightened():
    assert read(sbit(GREY[..., 0].astype("u2") << 4, 12)).max() == 16


def test_a_few_hot_pixels_or_other_files_do_not_hide_a_sliver(caplog):
    dim = np.random.RandomState(0).randint(0, 1024, (64, 64)).astype("u2")
    dim[5, 5] = 65535
    images = [Image.fromarray(dim)] * 3 + [picture(0, i) for i in range(30)]
    list(read_pixels(images, 8))
    assert "3 image(s) use only a sliver of their range: 5 of the 256" in caplog.text
    caplog.clear()
    list(read_pixels(images, 8, Decoding.of("0,1023")))
    assert not caplog.text


def test_integers_read_on_two_scales_are_warned_of(caplog):
    list(read_pixels([Image.fromarray(GREY[..., 0].astype("i4") * n) for n in (1, 257)], 8))
    assert "White is 255 in some images of int32 and 65535 in others" in caplog.text


def test_a_stated_range_clips_and_spares_ordinary_photographs():
    values = np.array([[-np.inf, 0, 10, 12, 20, 99, np.nan]], "f4")
    assert read(tiff(values), (10, 20))[0, :, 0].tolist() == [0, 0, 0, 51, 255, 255, 0]
    for ends in ("0,1023", "0,1", "-1,1"):
        assert (read(encoded(Image.fromarray(RGB)), ends) == RGB).all()
    assert (read(encoded(Image.fromarray(RGB // 17)), "0,15") == RGB // 17 * 17).all()


def test_bands_of_other_files_and_of_arrays():
    assert (read(encoded(Image.fromarray(RGB)), None, 1) == GREY).all()
    assert (read(encoded(Image.fromarray(RGB)), None, "1,2") == RGB * [1, 1, 0]).all()
    with pytest.raises(UnreadableImage, match=r"3 band.*band 4"):
        read(encoded(Image.fromarray(RGB)), None, "4,3,2")
    square = deepened(BANDS[:, :24], 1023, "i2")
    arrays = [square, torch.from_numpy(square).permute(2, 0, 1)]
    for _, pixels in read_pixels(arrays, 24, Decoding.of((0, 1023), (6, 1, 2))):
        assert (pixels == BANDS[:, :24, [5, 0, 1]]).all()


def test_colours_with_a_further_band_are_read_with_a_warning(tmp_path, caplog):
    (tmp_path / "x").write_bytes(tiff(BANDS[:, :24, :4], photometric="rgb", extrasamples=[0]))
    ((_, pixels),) = read_pixels([tmp_path / "x"], 24)
    assert (pixels == RGB[:, :24]).all()
    assert "have 4 bands, and only the first 3" in caplog.text


def test_frames_and_slices_give_the_first():
    stack = np.moveaxis(deepened(BANDS, 65535), 2, 0)
    for options in ({"metadata": None}, {"imagej": True, "metadata": {"axes": "ZYX"}}):
        assert (read(tiff(stack, **options)) == GREY).all()
    both = tiff(stack.reshape(2, 3, 24, 32), imagej=True, metadata={"axes": "TCYX"})
    assert (read(both, None, "1,2,3") == RGB).all()


def test_a_deep_tiff_is_turned_upright_and_refused_if_cut_short():
    data = tiff(deepened(np.rot90(RGB), 1, "f4"), extratags=[(274, "H", 1, 6)])
    assert (read(data) == RGB).all()
    for compression in (None, "zlib", "lzw", "packbits", "zstd"):
        for values in (RGB, deepened(RGB, 65535)):
            with pytest.raises(UnreadableImage):
                read(tiff(values, compression=compression, rowsperstrip=8)[:-300])
    with pytest.raises(UnreadableImage, match="not real numbers"):
        read(tiff(np.ones((4, 5), complex)))


@pytest.mark.parametrize(
    "options", [("5",), ("9,1",), ("0,inf",), ("a,b",), (None, "0"), (None, "1,2,3,4"), (None, 1.5)]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=r"--(pixel-range|bands) takes"):
        Decoding.of(*options)


def test_a_png_with_megabytes_of_metadata():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<li/>" * 10**6, zip=True)
    data = encoded(Image.fromarray(RGB), pnginfo=history, icc_profile=bytes(2 * 10**6))
    assert (read(data) == RGB).all()


def with_crop(avif, *terms):
    """Adds a `clap` property to the one item that Pillow writes."""
    data = bytearray(avif)
    at = {name: data.index(name) - 4 for name in (b"meta", b"iloc", b"iprp", b"ipco", b"ipma")}
    ends = {name: start + int.from_bytes(data[start : start + 4]) for name, start in at.items()}
    count, position = 1, at[b"ipco"] + 8
    while position < ends[b"ipco"]:
        count, position = count + 1, position + int.from_bytes(data[position : position + 4])
    growth = {at[b"meta"]: 41, at[b"iprp"]: 41, at[b"ipco"]: 40, at[b"ipma"]: 1}
    for where, more in (growth | {ends[b"iloc"] - 8: 41}).items():
        data[where : where + 4] = (int.from_bytes(data[where : where + 4]) + more).to_bytes(4)
    data[at[b"ipma"] + 18] += 1
    data.insert(ends[b"ipma"], 0x80 | count)
    data[position:position] = struct.pack(">I4s8i", 40, b"clap", *terms)
    return bytes(data)


def test_an_avif_is_cropped():
    avif = encoded(picture(0, 0, (64, 48)), "AVIF", subsampling="4:4:4")
    assert (read(with_crop(avif, 20, 1, 20, 2, -4, 1, 3, 1)) == read(avif)[22:32, 18:38]).all()
    with pytest.raises(UnreadableImage, match="crop lies outside"):
        read(with_crop(avif, 20, 1, 10, 1, 40, 1, 0, 1))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("BMP", {}), ("GIF", {})],
)
def test_truncated_files_are_read_on_request_as_pillow_would(kind, options, monkeypatch):
    whole = encoded(picture(0, 0, (200, 200)), kind, **options)
    assert (read(whole, truncated=True) == read(whole)).all()
    data = whole[: len(whole) * 2 // 3]
    with pytest.raises(UnreadableImage):
        read(data)
    ours = read(data, truncated=True)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert (ours == np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))).all()


def test_a_support_set_is_held_once_and_keeps_each_image_with_its_name():
    images = [picture(i % 3, i, (8, 8)) for i in range(300)]
    tracemalloc.start()
    support = SupportSet.of(images, [i % 3 for i in range(300)], 128, is_grouped=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * support.pixels.numel()
    for name, pixels, label in zip(support.names, support.pixels, support.labels, strict=True):
        position = int(name.split()[1])
        assert label == position % 3
        assert (pixels.numpy() == images[position].resize((128, 128))).all()


def test_running_out_of_memory_is_explained_and_never_skipped(monkeypatch, tmp_path):
    def fail(*arguments, **keywords):
        raise MemoryError

    picture(0, 0).save(tmp_path / "a.png")
    monkeypatch.setattr(Image, "open", fail)
    with pytest.raises(InputError, match=r"Memory ran out in decoding .*a\.png"):
        SupportSet.of([tmp_path / "a.png"] * 2, "ab", 32, skip_unreadable=True)
    monkeypatch.setattr(supportset, "spare_bytes", lambda *_: 1000)
    with pytest.raises(InputError, match=r"Memory ran out in holding 2 images.*--image-size"):
        SupportSet.of([tmp_path / "a.png"] * 2, "ab", 32)


def test_planar_grey_keeps_its_alpha():
    layout = {"photometric": "minisblack", "planarconfig": "separate", "extrasamples": [2]}
    data = tiff(np.moveaxis(BANDS[..., :2], 2, 0), compression="zlib", **layout)
    assert (read(data) == read(encoded(Image.fromarray(BANDS[..., :2])))).all()


def test_near_infrared_is_not_alpha_but_a_cutout_is(caplog):
    with_infrared = tiff(BANDS[..., :4].copy())
    np.testing.assert_array_equal(read(with_infrared), RGB)
    list(read_pixels([with_infrared], 8))
    assert "4 bands, and only the first 3" in caplog.text
    is_visible = np.tri(24, 32, dtype=bool)[..., None]
    cutout = tiff(np.dstack([RGB, is_visible * np.uint8(255)]))
    np.testing.assert_array_equal(read(cutout), np.where(is_visible, RGB, 255))


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_white_ink_goes_on_black_except_for_older_models(mode):
    ink = np.tri(24, 32, dtype="u1")[..., None] * 255
    white, black = (Image.fromarray(np.dstack([np.full_like(RGB, n), ink])) for n in (255, 0))
    np.testing.assert_array_equal(read(encoded(white.convert(mode))), ink.repeat(3, 2))
    np.testing.assert_array_equal(read(encoded(black.convert(mode))), 255 - ink.repeat(3, 2))
    assert (read(encoded(white), always_on_white=True) == 255).all()
    ((_, pixels),) = read_pixels([np.asarray(white)], 8, Decoding(always_on_white=True))
    assert (pixels == 255).all()


@pytest.mark.parametrize("subifds", [1, None])
def test_a_thumbnail_is_never_taken_for_the_picture(subifds):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as file:
        file.write(RGB[::8, ::8], subfiletype=1, subifds=subifds, metadata=None)
        file.write(RGB, metadata=None)
    with pytest.raises(UnreadableImage, match="only a thumbnail"):
        read(buffer.getvalue())
    with pytest.raises(UnreadableImage, match="camera RAW files are not read"):
        decode(buffer.getvalue(), "shot.dng")
