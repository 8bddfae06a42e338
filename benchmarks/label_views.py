"""Screenshots of every view of `label`, in light and dark, at a laptop's and a tablet's size.

It labels scikit-learn's digits with their true classes. docs/label.png is one of the pictures.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Browser, Page, sync_playwright
from sklearn.datasets import load_digits

from fsl_wfrm import LabelProject
from fsl_wfrm.fewshot.digits import CLASSES, IMAGE_SIZE, write_digits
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
_PICTURES_LOADED = "() => [...document.images].slice(0, 24).every((image) => image.complete)"


@contextmanager
def chromium() -> Iterator[Browser]:
    """The one on the PATH, which can reach only this machine."""
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=[offline, "--disable-gpu"])


def shoot(page: Page, path: Path) -> None:
    for size, (width, height) in SIZES.items():
        page.set_viewport_size({"width": width, "height": height})
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=f"{path}-{size}-{scheme}.png", animations="disabled")


def label_truly(project: LabelProject) -> None:
    """Except for one, so that there is something to review."""
    targets, classes = load_digits().target, CLASSES.split(",")

    def truth(image: str) -> str:
        return classes[targets[int(image[6:10])] - 1]

    project.add_classes(classes)
    for _ in range(4):
        for guess in project.suggest(10):
            project.label(guess.image, truth(guess.image))
    project.label(project.predicted("six")[-1].image, "seven")
    for image in project.to_check(50):
        project.label(image, truth(image), check=True)


def states(project: LabelProject) -> Iterator[tuple[str, list[str]]]:
    """Each view's name and keys, once the project is ready for it."""
    yield "loading", []
    project.encode(40)
    yield "encoding", []
    project.encode()
    for name in ("label", "browse", "review", "check", "export"):
        yield f"empty-{name}", [name[0]]
    label_truly(project)
    yield from VIEWS.items()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("views", nargs="*", help="Only these, such as label or empty-check.")
    parser.add_argument("--out", type=Path, default=Path("runs/label-views"))
    options = parser.parse_args()
    with TemporaryDirectory() as scratch, chromium() as browser:
        write_digits(folder := Path(scratch, "digits"))
        (folder / "scan.png").write_text("This is not an image.")
        page = browser.new_page()
        page.set_default_timeout(120_000)
        with (
            LabelProject(folder, Path(scratch, "project"), image_size=IMAGE_SIZE) as project,
            listen("127.0.0.1", 0) as listener,
            serving(Worker(project), listener) as url,
        ):
            for name, keys in states(project):
                if name in options.views or not options.views:
                    page.goto(url)
                    for key in ["Shift", *keys]:
                        page.keyboard.press(key)
                        page.wait_for_selector("main[aria-busy=false]:not(:has(.stale))")
                    page.wait_for_function(_PICTURES_LOADED)
                    shoot(page, options.out / name)
        page.keyboard.press("b")
        page.wait_for_selector("#notices p")
        shoot(page, options.out / "stopped")


if __name__ == "__main__":
    main()
