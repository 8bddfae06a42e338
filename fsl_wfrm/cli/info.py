"""info."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fsl_wfrm.errors import InputError
from fsl_wfrm.report.render import settings_of
from fsl_wfrm.report.tables import aligned
from fsl_wfrm.results import load_run
from fsl_wfrm.runtime.atomic import is_of_kind

Facts = list[tuple[str, object]]


def info(path: Annotated[Path, Argument(help="A store, run folder, model or backbone.")]) -> None:
    """Describe a store, a run, a model, its ONNX export or a meta-trained backbone."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    from fsl_wfrm.episodes.store import is_hdf5
    from fsl_wfrm.model.onnxmodel import is_onnx

    if path.is_dir():
        facts = _run_facts(path)
    elif is_hdf5(path) or path.suffix in (".h5", ".hdf5"):
        facts = _store_facts(path)
    elif is_onnx(path):
        facts = _export_facts(path)
    else:
        facts = _backbone_facts(path) or _model_facts(path)
    print(aligned([(name, str(value)) for name, value in facts], left=2))


def _store_facts(path: Path) -> Facts:
    from fsl_wfrm.episodes.store import Store
    from fsl_wfrm.images.classfolders import SPLITS

    with Store(path) as store:
        spec = store.spec
        facts: Facts = [
            ("store", f"{store.name} (partial)" if spec.partial else store.name),
            ("format version", store.format_version),
            ("fingerprint", store.fingerprint),
            ("classes", len(spec.classes)),
            ("images", len(store)),
        ]
    facts += _decoding_facts(spec.decoding)
    facts += [("caveat", caveat) for caveat in spec.caveats]
    for split in SPLITS:
        if sizes := [spec.classes[index].size for index in spec.class_ids(split)]:
            groups = f" in {len(spec.groups(split))} superclasses" if spec.groups(split) else ""
            each = min(sizes) if min(sizes) == max(sizes) else f"{min(sizes)} to {max(sizes)}"
            facts.append((split, f"{len(sizes)} classes{groups}, {sum(sizes)} images, {each} each"))
    return facts


def _decoding_facts(stated: dict[str, list[float]]) -> Facts:
    return [(k.replace("_", " "), ",".join(f"{n:g}" for n in v)) for k, v in stated.items()]


def _run_facts(path: Path) -> Facts:
    run = load_run(path)
    manifest = run.manifest
    facts: Facts = [("run", path), *settings_of(manifest)]
    for dataset, methods in manifest.planned.items():
        counts = [f"{name} {len(run.accuracies(dataset, name))}/{n}" for name, n in methods.items()]
        facts.append((dataset, f"{', '.join(counts)} {'seeds' if manifest.is_dg else 'episodes'}"))
    return facts


def _export_facts(path: Path) -> Facts:
    from fsl_wfrm.model.onnxmodel import OnnxFile

    file = OnnxFile(path)
    facts: Facts = [("ONNX export", path), ("image size", file.image_size)]
    facts += _decoding_facts(file.decoding.stated())
    facts.append(("outputs", ", ".join(file.outputs)))
    facts.append(("calibrated", {True: "yes", False: "no", None: "unknown"}[file.is_calibrated]))
    if file.reject is not None:
        facts.append(("reject", file.reject))
    return facts + [("class", name) for name in file.classes]


def _backbone_facts(path: Path) -> Facts:
    from fsl_wfrm.backbones.metatrained import BackboneFile

    if not path.is_file() or not is_of_kind(path, "a backbone"):
        return []
    training = BackboneFile.read(path).training
    return [
        ("backbone", path),
        ("meta-trained on", training["store"]),
        *((k.replace("_", " "), v) for k, v in training["settings"].items() if v is not None),
        ("selected after", f"{training['selected']} episodes"),
        ("validation", f"{dict(training['validations'])[training['selected']]:.2f}%"),
    ]


def _model_facts(path: Path) -> Facts:
    from fsl_wfrm.model.estimate import Estimate
    from fsl_wfrm.model.file import ModelFile

    file = ModelFile.read(path)
    backbone, training = file.description["backbone"], file.description["training"]
    classes = file.description["classes"]
    calibrated = "yes" if file.group("calibration") else "no"
    if count := training.get("calibrated_on"):
        calibrated += f", on {count} other images"
    if training.get("rejection_is_weak"):
        calibrated += ", but --reject may let images of another kind through"
    if file.is_from_dg:
        own = [(key, training[key]) for key in ("seed", "selection", "step")]
        own += [("source", name) for name in training["sources"]]
    else:
        own = [("weights", backbone["fingerprint"])]
        own += [("held-out accuracy", Estimate.stored(training) or "unknown")]
        counts = zip(classes, training["images_per_class"], strict=True)
        classes = [f"{name} ({count} images)" for name, count in counts]
    is_embedded = file.has_backbone and not file.is_from_dg
    facts: Facts = [
        ("model", path),
        ("format version", file.format_version),
        ("method", training["method"]),
        ("backbone", backbone["name"] + (" (embedded)" if is_embedded else "")),
    ]
    if backbone["commit"]:
        facts.append(("commit", backbone["commit"]))
    facts += own
    facts += [(key.replace("_", " "), v) for key, v in file.description["preprocessing"].items()]
    facts.append(("calibrated", calibrated))
    if "reject" in training:
        facts.append(("reject", training["reject"]))
    if file.group("kept"):
        facts.append(("support images", "kept in the file"))
    return facts + [("class", name) for name in classes]
