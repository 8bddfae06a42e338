import re
import subprocess
import sys

import numpy as np

from fsl_wfrm.inspection.pages import write_gallery
from fsl_wfrm.model.predict import Prediction

PIXELS = np.zeros((8, 8, 3), np.uint8)


def test_a_gallery_needs_no_labels_and_keeps_names_as_text(tmp_path):
    rows = [Prediction(name, 0, None, PIXELS, {}) for name in ("<img src=x>é\udcff.png", "{{ 1 }}")]
    write_gallery(tmp_path / "p.html", "Next", "Two images.", rows, classes=())
    text = (tmp_path / "p.html").read_text(encoding="ascii")
    assert re.findall("<small>(.*?)</small>", text) == [
        "&lt;img src=x&gt;&#233;&#56575;.png",
        "{{ 1 }}",
    ]
    assert 'class="guess"' not in text
    assert "default-src 'none'" in text


def test_pages_import_no_torch():
    code = "import sys, fsl_wfrm.inspection.pages, fsl_wfrm.report.charts; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jinja2" in modules
    assert "torch" not in modules
