"""The routes of `label`. Images are known by their position in the pool, and never by a path."""

import io
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse, Response
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel

from fsl_wfrm.errors import DivergenceError, InputError
from fsl_wfrm.fewshot.labelling.journal import describe
from fsl_wfrm.fewshot.labelling.learning import Guess
from fsl_wfrm.fewshot.labelling.project import FIRST_IMAGES
from fsl_wfrm.fewshot.labelling.worker import Worker
from fsl_wfrm.web.label_guard import Guard

Json = dict[str, Any]

_STATIC = Path(__file__).parent / "static" / "label"
_SIDES = {"small": 320, "large": 1280, "full": 2**14}
_QUEUE, _PAGE, _MOST_PROBLEMS = 6, 48, 500
_CHANGED = "was changed in another tab, so this was not saved. Here is how things stand now."


class Action(BaseModel):
    action: Literal["label", "none", "skip", "add", "rename", "merge", "remove", "undo"]
    revision: int
    """That of the project when the page drew what the user acted on."""
    images: list[int] = []
    name: str = ""
    to: str = ""
    is_new: bool = False
    check: bool = False


def make_app(worker: Worker, token: str) -> Guard:
    app = FastAPI(openapi_url=None)
    app.include_router(Routes(worker).router, prefix=f"/{token}")
    app.mount(f"/{token}/static", StaticFiles(directory=_STATIC))

    def explain(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error)}, 507 if isinstance(error, OSError) else 400)

    for kind in (InputError, DivergenceError, OSError):
        app.add_exception_handler(kind, explain)
    return Guard(app, token)


class Routes:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.project, self.pool = worker, worker.project, worker.project.pool
        self.router = router = APIRouter()
        router.get("/")(self.page)
        router.get("/state")(self.state)
        awaited = [Depends(self._pausing)]
        router.post("/actions", dependencies=awaited)(self.act)
        routes: dict[str, Callable[..., object]] = {
            "/images/{position}/{size}": self.image,
            "/suggestions": self.suggestions,
            "/browse": self.browse,
            "/suspects": self.suspects,
            "/to-check": self.to_check,
            "/accuracy": self.accuracy,
            "/problems": self.problems,
            "/labels.csv": self.labels_file,
            "/predictions.csv": self.predictions_file,
            "/model.safetensors": self.model_file,
            "/model.onnx": self.onnx_file,
        }
        for path, route in routes.items():
            router.get(path, dependencies=awaited)(route)

    def page(self) -> Response:
        return FileResponse(_STATIC / "index.html")

    def state(self) -> Json:
        project, pool, journal = self.project, self.pool, self.project.journal
        with project.lock:
            counts = Counter(project.labels.values())
            verdicts = Counter(
                "check" if own.is_check else own.verdict for own in journal.decisions.values()
            )
            return {
                "revision": journal.revision,
                "folder": _text(pool.folder.name),
                "project": _text(str(project.storage.root)),
                "images": len(pool.names),
                "encoded": len(pool.rows),
                "left": project.images_left,
                "needed": min(FIRST_IMAGES, len(pool.names)),
                "secondsLeft": self.worker.seconds_left,
                "isLoaded": pool.is_open,
                "isReady": project.is_ready,
                "classes": [{"name": name, "count": counts[name]} for name in project.classes],
                "none": verdicts["none"],
                "skipped": verdicts["skip"],
                "checked": verdicts["check"],
                "problems": len(project.problems),
                "undo": describe(journal.steps[-1].action) if journal.steps else None,
                "notices": list(map(_text, [*self.worker.errors, *project.storage.notices])),
            }

    def act(self, request: Action) -> Json:
        project, names = self.project, list(map(self._name, request.images))
        with project.lock:
            self._require_current(request, names)
            undone: list[str] = []
            match request.action:
                case "label":
                    project.label(names, request.name, check=request.check)
                case "none":
                    project.mark_none(names, check=request.check)
                case "skip":
                    project.skip(names, check=request.check)
                case "add":
                    project.add_classes([request.name])
                case "rename":
                    project.rename_class(request.name, request.to)
                case "merge":
                    project.merge_classes(request.name, request.to)
                case "remove":
                    project.remove_class(request.name)
                case "undo":
                    undone = project.undo()
            reopened = [self.pool.positions[n] for n in undone if n in self.pool.positions]
            return self.state() | {"reopened": reopened[0] if len(reopened) == 1 else None}

    def image(self, position: int, size: Literal["small", "large", "full"]) -> Response:
        self._require_loaded()
        picture, buffer = self.pool.picture(self._name(position)), io.BytesIO()
        picture.thumbnail((_SIDES[size],) * 2)
        # Small pictures are enlarged on the page, which would show up a JPEG's faults.
        if size == "full" or max(picture.size) < _SIDES["small"]:
            picture.save(buffer, kind := "png", compress_level=1)
        else:
            picture.save(buffer, kind := "jpeg", quality=90)
        keep = {"Cache-Control": "private, max-age=86400"}
        return Response(buffer.getvalue(), headers=keep, media_type=f"image/{kind}")

    def suggestions(self, first: int | None = None) -> Json:
        self._require_loaded()
        with self.project.lock:
            guesses = self.project.suggest(
                _QUEUE, first=None if first is None else self._name(first)
            )
            return self._listing(list(map(self._card, guesses)))

    def browse(
        self, kind: Literal["predicted", "label", "none", "skip"], name: str = "", start: int = 0
    ) -> Json:
        self._require_loaded()
        project, page = self.project, slice(max(0, start), max(0, start) + _PAGE)
        with project.lock:
            counts = project.predicted_counts()
            if kind == "predicted":
                guesses, total = project.predicted(name, page.stop)[page], counts[name]
            else:
                names = project.decided(kind, name or None)
                guesses, total = [Guess(image, None, None) for image in names[page]], len(names)
            predicted = [counts[own] for own in project.classes]
            cards = list(map(self._card, guesses))
            return self._listing(cards) | {"total": total, "page": _PAGE, "predicted": predicted}

    def suspects(self) -> Json:
        self._require_loaded()
        revision = self.project.journal.revision
        cards = [
            self._card(Guess(own.path, str(own.looks_like), None)) | {"label": own.label}
            for own in self.project.suspects()
        ]
        return {"revision": revision, "images": cards}

    def to_check(self) -> Json:
        with self.project.lock:
            names = self.project.to_check(len(self.pool.names))
            cards = [self._card(Guess(name, None, None)) for name in names[:2]]
            return self._listing(cards) | {"total": len(names)}

    def accuracy(self) -> Json:
        self._require_loaded()
        check = self.project.check()
        return vars(check) | {"estimate": check.estimate and check.estimate.as_json()}

    def problems(self) -> list[Json]:
        listed = sorted(self.project.problems.items())[:_MOST_PROBLEMS]
        return [{"name": _text(name), "reason": _text(reason)} for name, reason in listed]

    def labels_file(self) -> Response:
        return Response(self.project.storage.labels.read_bytes(), media_type="text/csv")

    def predictions_file(self) -> Response:
        lines = (_text(line) + "\n" for line in self.project.predictions())
        return Response("".join(lines), media_type="text/csv")

    def model_file(self) -> Response:
        if (path := self.project.save_model()) is None:
            raise HTTPException(404, "There is no model yet. Label images of two classes.")
        return Response(path.read_bytes(), media_type="application/octet-stream")

    def onnx_file(self) -> Response:
        with TemporaryDirectory() as folder:
            self.project.export(path := Path(folder) / "model.onnx")
            return Response(path.read_bytes(), media_type="application/octet-stream")

    def _pausing(self) -> Iterator[None]:
        with self.worker.paused():
            yield

    def _require_loaded(self) -> None:
        if not self.pool.is_open:
            raise HTTPException(503, "The backbone is still loading.")

    def _require_current(self, request: Action, names: list[str]) -> None:
        """A tab may not write over what it has not seen."""
        journal = self.project.journal
        decisions = filter(None, map(journal.decisions.get, names))
        if any(decision.revision > request.revision for decision in decisions):
            raise HTTPException(409, f"That image {_CHANGED}")
        if request.action == "label" and not request.is_new and request.name not in journal.classes:
            raise HTTPException(409, f"That class {_CHANGED}")
        if request.action == "undo" and request.revision != journal.revision:
            raise HTTPException(409, f"The project {_CHANGED}")

    def _name(self, position: int) -> str:
        if not 0 <= position < len(self.pool.names):
            raise HTTPException(404, "There is no such image.")
        return self.pool.names[position]

    def _listing(self, cards: list[Json]) -> Json:
        return {"revision": self.project.journal.revision, "images": cards}

    def _card(self, guess: Guess) -> Json:
        return {
            "id": self.pool.positions[guess.image],
            "name": _text(guess.image),
            "guess": guess.label,
            "probability": guess.probability,
        }


def _text(name: str) -> str:
    """A file's name may hold bytes that JSON cannot."""
    return name.encode(errors="backslashreplace").decode()
