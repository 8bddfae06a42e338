"""The page of `label`, in Chromium."""

import csv
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.label_views import chromium
from fsl_wfrm import LabelProject, OnnxModel
from fsl_wfrm.fewshot.labelling.worker import Worker
from fsl_wfrm.web.hosting import listen
from fsl_wfrm.web.label import serving
from tests.helpers import picture

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
PATIENCE = 120_000
expect.set_options(timeout=PATIENCE / 4)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a tab. The test fails if a script does, or if anything is asked of another address."""
    context, faults = browser.new_context(), []
    context.set_default_timeout(PATIENCE)

    def open_tab(url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        origin = url.rsplit("/", 2)[0]
        own = f"{origin}/", f"blob:{origin}/"
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request))
        page.goto(url)
        return page

    yield open_tab
    context.close()
    assert not faults


@contextmanager
def served(project):
    worker, stop = Worker(project), threading.Event()
    thread = threading.Thread(target=worker.run, args=[stop])
    with listen("127.0.0.1", 0) as listener, serving(worker, listener) as url:
        thread.start()
        try:
            yield url
        finally:
            stop.set()
            thread.join()


def settle(page):
    page.wait_for_selector("main[aria-busy=false]")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        settle(page)


def click(page, text):
    page.get_by_role("button", name=re.compile(rf"^{text}")).first.click()
    settle(page)


def shown(page):
    return page.locator("main[aria-busy=false] .stage").get_attribute("data-image")


def classes(page):
    return page.locator(".class .name").all_text_contents()


def type_class(page, name):
    press(page, "/")
    page.keyboard.type(name)
    press(page, "Enter")
    expect(page.locator("dialog")).to_have_count(0)


def by_keyboard(page, name):
    if page.locator(".guess .name").all_text_contents() == [name]:
        press(page, "Enter")
    elif name in classes(page):
        press(page, str(classes(page).index(name) + 1))
    else:
        type_class(page, name)


def by_mouse(page, name):
    if page.locator(".guess .name").all_text_contents() == [name]:
        page.click(".guess")
    elif name in classes(page):
        page.click(f".class[title={name}]")
    else:
        page.click("#find")
        page.fill("dialog input", name)
        page.click(".option:has(.plus)")
    settle(page)


@pytest.fixture(scope="module")
def photographs(flowers, tmp_path_factory):
    """The folder of the flowers, and a project that has their features and no labels."""
    folder, out = flowers["daisy"][0].parents[1], tmp_path_factory.mktemp("encoded")
    with LabelProject(folder, out, image_size=84) as project:
        project.encode()
    return folder, out


@pytest.mark.weights
@pytest.mark.parametrize("answer", [by_mouse, by_keyboard])
def test_from_a_folder_of_flowers_to_an_exported_model(visit, photographs, tmp_path, answer):
    def go(title):
        if answer is by_mouse:
            click(page, title)
        else:
            press(page, title[0].lower())

    def download(name, key):
        go("Export")
        with page.expect_download(timeout=5 * PATIENCE) as event:
            if answer is by_mouse:
                page.click(f"[data-name='{name}']")
            else:
                press(page, key)
            go("Label")  # Which goes on working meanwhile.
            assert shown(page)
        event.value.save_as(tmp_path / name)
        return tmp_path / name

    folder, out = photographs[0], shutil.copytree(photographs[1], tmp_path / "project")
    with LabelProject(folder, out) as project, served(project) as url:
        page = visit(url)
        for view, count in (("Label", 12), ("Check", 6)):
            settle(page)
            go(view)
            for _ in range(count):
                answer(page, Path(shown(page)).parent.name)
        assert not page.locator(".guess, .guessed").count()
        expect(page.locator(".accuracy")).to_contain_text("On 6 random images")
        with download("predictions.csv", "p").open() as file:
            rows = list(csv.DictReader(file))
        model = OnnxModel.load(download("model.onnx", "o"))
    assert len(project.labels) == 12
    assert all(name.startswith(label) for name, label in project.labels.items())
    assert len(rows) == 100
    assert sum(Path(row["path"]).parent.name == row["label"] for row in rows) >= 80
    paths, labels = zip(*[(row["path"], row["label"]) for row in rows[::5]], strict=True)
    assert tuple(model.predict(paths)) == labels


def test_classes_are_edited_and_undone_by_keyboard_and_names_stay_text(visit, launch, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    (odd := tmp_path / markup).mkdir()
    for index in range(4):
        picture(index, 0).save(odd / f"{markup}{index}.png")
    with served(project := launch(odd)) as url:
        page = visit(url)
        order = []
        for step in (markup, "bee", "n", "s"):
            order.append(shown(page))
            (press if step in ("n", "s") else type_class)(page, step)
        expect(page.locator("main")).to_contain_text("nothing left")
        assert project.labels == {order[0]: markup, order[1]: "bee"}
        assert (project.decided("none"), project.decided("skip")) == (order[2:3], order[3:])
        press(page, "u", "f")
        expect(page.locator("dialog h2")).to_have_text(order[3])
        assert (page.inner_text("h1"), classes(page)) == (markup, [markup, "bee"])
        assert not page.locator("img[src=x]").count()

        press(page, "Escape", "m", "Control+a", *"ant", "Enter")
        assert project.classes == ["ant", "bee"]
        press(page, "Tab", "b", "Tab", "Enter")
        assert project.labels == dict.fromkeys(order[:2], "bee")
        press(page, "Escape", "Control+z")
        assert (classes(page), shown(page)) == (["ant", "bee"], order[3])


def test_many_images_are_confirmed_or_moved_and_a_wrong_label_is_reviewed(visit, launch):
    def selected():
        return [
            own.get_attribute("data-image")
            for own in page.locator(".tile[aria-pressed=true]").all()
        ]

    project = launch()
    for name in ("ant", "bee", "cow"):
        project.label([f"{name}/0{index}.png" for index in range(4)], name)
    with served(project) as url:
        page = visit(url + "#browse")
        expect(page.locator(".tile").first).to_be_visible()
        press(page, "a")
        ants = selected()
        assert ants == [guess.image for guess in project.predicted("ant")]
        press(page, "Enter", "j")
        assert {project.labels[name] for name in ants} == {"ant"}

        page.locator(".tile").last.click()
        (bee,) = selected()
        page.click(".class[title=cow]")
        settle(page)
        assert project.labels[bee] == "cow"
        click(page, "Review")
        assert shown(page) == bee
        click(page, "Change to “bee”")
        expect(page.locator("main")).to_contain_text("No label looks wrong")
        assert project.labels[bee] == "bee"


def test_two_tabs_lose_nothing(visit, launch):
    with served(project := launch(classes=["ant", "bee"])) as url:
        one, other = visit(url), visit(url)
        image = shown(one)
        assert shown(other) == image
        held = []
        other.route(
            "**/state?*", held.append
        )  # So that this tab does not hear of the first's label.
        press(one, "1")
        other.keyboard.press("2")
        expect(other.locator("#status")).to_contain_text("changed in another tab")
        other.unroute("**/state?*")
        second = shown(other)
        press(other, "2")
        expect(one.locator("#totals")).to_contain_text("Labelled2")
    assert project.labels == {image: "ant", second: "bee"}


def test_a_kill_loses_no_label_that_the_page_showed(visit, launch, folder, tiny_backbone, tmp_path):
    out, given = tmp_path / "project", {}
    flags = "--out", out, "--backbone", tiny_backbone, "--image-size", "32", "--no-browser"
    command = [sys.executable, "-m", "fsl_wfrm", "label", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            page = visit(process.stdout.readline().strip())
            for _ in range(5):
                image = shown(page)
                given[image] = image[:3]
                by_keyboard(page, image[:3])
            last = shown(page)
            page.keyboard.press("s")  # The kill races with this action.
        finally:
            process.kill()
    expect(page.locator("#notices")).to_contain_text("has stopped")
    was_shown = page.inner_text("#status").startswith("Skipped")
    _, *rows = csv.reader((out / "labels.csv").read_text().splitlines())
    assert {path.removeprefix("../images/"): label for path, label in rows} == given

    with served(project := launch()) as url:
        expect(visit(url).locator("#totals")).to_contain_text("Labelled5")
    assert project.decided("skip") == [last] or not was_shown
