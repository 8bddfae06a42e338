"""Screenshots of every view of `label`, in light and dark, at a laptop's and a tablet's size.

It labels scikit-learn's digits with their true classes. docs/label.png is one of the pictures.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright
from sklearn.datasets import load_digits

from fsl_wfrm import LabelProject
from fsl_wfrm.fewshot.labelling.digits import CLASSES, IMAGE_SIZE, write_digits
from fsl_wfrm.fewshot.labelling.worker import Worker
from fsl_wfrm.web.hosting import listen
from fsl_wfrm.web.label import serving

SIZES = {"laptop": (1280, 720), "tablet": (768, 1024)}
# The keys that lead to each view.
VIEWS = {
    "label": ["l"],
    "find": ["l", "/"],
    "classes": ["l", "m"],
    "full-size": ["l", "f"],
    "keys": ["l", "?"],
    "browse": ["b", "j", "j", "ArrowRight", " ", "ArrowRight", " ", "ArrowDown", " "],
    "review": ["r"],
    "check": ["c"],
    "export": ["e"],
}


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on the PATH, which can reach only this machine."""
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=[offline, "--disable-gpu"])


def shoot(page: Page, name: str, keys: list[str], out: Path) -> None:
    page.reload()
    for key in ["Shift", *keys]:
        page.keyboard.press(key)
        page.wait_for_selector("main[aria-busy=false]:not(:has(.stale))")
    page.wait_for_function("() => [...document.images].slice(0, 24).every((i) => i.complete)")
    for size, (width, height) in SIZES.items():
        page.set_viewport_size({"width": width, "height": height})
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=out / f"{name}-{size}-{scheme}.png", animations="disabled")


def label_truly(project: LabelProject) -> None:
    """Except for one, so that there is something to review."""
    targets = load_digits().target

    def truth(image: str) -> str:
        return str(targets[int(image[6:10])])

    for _ in range(60):
        (guess,) = project.suggest(1)
        project.label(guess.image, truth(guess.image))
    project.label(project.predicted("6")[-1].image, "7")
    for image in project.to_check(50):
        project.label(image, truth(image), check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/label-views"))
    out = parser.parse_args().out
    write_digits(out / "digits")
    project = LabelProject(out / "digits", out / "project", image_size=IMAGE_SIZE)
    while project.journal.steps:
        project.undo()
    with (
        project,
        listen("127.0.0.1", 0) as listener,
        serving(Worker(project), listener) as url,
        chromium() as browser,
    ):
        page = browser.new_page()
        page.set_default_timeout(120_000)
        page.goto(url)
        shoot(page, "loading", [], out)
        project.encode(40)
        shoot(page, "encoding", [], out)
        project.encode()
        for name in ("label", "browse", "review", "check", "export"):
            shoot(page, f"empty-{name}", [name[0]], out)
        project.add_classes(CLASSES.split(","))
        label_truly(project)
        for name, keys in VIEWS.items():
            shoot(page, name, keys, out)


if __name__ == "__main__":
    main()
