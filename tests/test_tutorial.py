import json
import re
import shlex
import subprocess
import sys

from tests.helpers import ROOT, documented_code, picture, write_classes


def test_the_tutorial_runs_as_written(cli, tiny_backbone, tmp_path, monkeypatch):
    """Only the backbone is another, which takes no time."""
    monkeypatch.chdir(tmp_path)
    for folder, count in (("photos", 6), ("test", 8), ("more", 7)):
        write_classes(tmp_path / folder, dict.fromkeys(["rose", "tulip"], count), noise=30)
    (tmp_path / "new").mkdir()
    for label in range(6):
        picture(label, 0, (60, 40), noise=0).save(tmp_path / f"new/{label}.jpg")

    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    first, *others = map(shlex.split, re.findall(r"(?m)^fsl-wfrm (.*)", page))
    for command in ([*first, "--backbone", tiny_backbone, "--image-size", 32], *others):
        assert (result := cli(*command)).status == 0, result.err

    code = "import json, sys; sys.modules['torch'] = None\n"
    code += documented_code("tutorial.md", "OnnxModel") + "print(json.dumps(labels))"
    deployed = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    rows = cli("predict", "flowers.safetensors", "new", "--reject", 0.05, "--format", "json").json()
    assert deployed == [row["label"] for row in rows]
    assert deployed[:2] == ["rose", "tulip"]
    assert None in deployed
