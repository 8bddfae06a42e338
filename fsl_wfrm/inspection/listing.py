"""Predictions as text, a line at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fsl_wfrm.images.labelled import Label
from fsl_wfrm.model.predict import Prediction
from fsl_wfrm.report.tables import csv_line, printable

_REJECTED = "(none)"


def list_predictions(
    predictions: Iterable[Prediction],
    classes: Sequence[Label],
    style: str,
    top_k: int,
    reject: float | None = None,
) -> Iterator[str]:
    """Lines of "table", "csv" or "json", with the `top_k` most likely classes of each image.

    With no `classes`, labels and probabilities are null.
    """
    records = (as_record(prediction, classes, top_k, reject) for prediction in predictions)
    ranks = ["", *(f"_{rank}" for rank in range(2, min(top_k, len(classes)) + 1))]
    extras = [] if reject is None else ["familiarity"]
    if style == "json":
        yield from _json_lines(records)
    elif style == "csv":
        pairs = (f"{key}{rank}" for rank in ranks for key in ("label", "probability"))
        yield csv_line(["path", *pairs, *extras])
        for record in records:
            cells = (cell for pair in _ranked(record) for cell in pair)
            yield csv_line([record["path"], *cells, *(record[key] for key in extras)])
    else:  # The path comes last, because its width is not known in advance.
        widest = ("Label" if reject is None else _REJECTED, *classes)
        width = max(len(printable(str(name))) for name in widest)
        yield (
            f"{'Label':{width}}  Probability  " * len(ranks)
            + "Familiarity  " * len(extras)
            + "Path"
        )
        for record in records:
            line = "".join(_cells(label, value, width) for label, value in _ranked(record))
            line += "".join(f"{record[key]:11.3f}  " for key in extras)
            yield line + printable(record["path"])


def as_record(
    prediction: Prediction, classes: Sequence[Label], top_k: int, reject: float | None
) -> dict[str, Any]:
    """One image's row of `predict --format json`."""
    if not classes:
        return {"path": prediction.name, "label": None, "probability": None}
    top = [{"label": classes[i], "probability": round(p, 6)} for i, p in prediction.best(top_k)]
    record: dict[str, Any] = {"path": prediction.name, **top[0]}
    if reject is not None:
        record["familiarity"] = round(float(prediction.outputs["familiarity"]), 6)
        if prediction.choice(reject) is None:
            record["label"] = None
    return record | ({"top": top} if top_k > 1 else {})


def _cells(label: Label | None, probability: float | None, width: int) -> str:
    if probability is None:
        return f"{'-':{width}}  {'-':>11}  "
    name = _REJECTED if label is None else printable(str(label))
    return f"{name:{width}}  {probability:11.3f}  "


def _ranked(record: dict[str, Any]) -> list[tuple[Label | None, float | None]]:
    return [
        (entry["label"], entry["probability"]) for entry in (record, *record.get("top", [])[1:])
    ]


def _json_lines(records: Iterable[dict[str, Any]]) -> Iterator[str]:
    yield "["
    previous = None
    for record in records:
        if previous is not None:
            yield f"  {previous},"
        previous = json.dumps(record)
    if previous is not None:
        yield f"  {previous}"
    yield "]"
