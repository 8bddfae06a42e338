import json
import tempfile

import pytest

from tests.helpers import ROOT


@pytest.mark.weights
def test_the_notebook_gives_a_calibrated_model_that_rejects(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    notebook = json.loads((ROOT / "examples/calibrated_model.ipynb").read_text(encoding="utf-8"))
    scope = {}
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), scope)

    accuracy = scope["is_right"].mean()
    low, high = scope["classifier"].held_out_["interval"]
    assert accuracy > 0.7  # Chance is 0.1.
    assert low <= 100 * accuracy <= high
    assert scope["confidence"].mean() == pytest.approx(accuracy, abs=0.1)
    assert scope["answers"] == ["0", None]
