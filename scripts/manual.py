"""MkDocs' hooks: the pages that lie outside docs/, and the reference that comes from the code."""

import html
import json
import re
from dataclasses import fields, is_dataclass
from importlib import import_module
from inspect import isabstract
from pathlib import Path

import typer.main
from mkdocs.structure.files import File

from fsl_wfrm.cli import app
from fsl_wfrm.dg.algorithms import ALGORITHMS

ROOT = Path(__file__).parents[1]
OUTSIDE = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "examples/calibrated_model.ipynb": "example.md",
}
PUBLIC = {
    "fsl_wfrm": "The package",
    "fsl_wfrm.parts": "Parts",
    "fsl_wfrm.episodes": "Stores and episodes",
    "fsl_wfrm.episodes.convert": "Converting",
    "fsl_wfrm.episodes.dataset": "A store as a dataset",
    "fsl_wfrm.results": "Runs",
}
# The other members of these classes serve our own commands, and may change.
MEMBERS = {
    "LabelProject": "labels classes problems encode suggest label mark_none skip undo add_classes "
    "rename_class merge_classes remove_class predicted suspects to_check check predictions "
    "save_model export close",
    "Run": "summary sensitivity accuracies",
    "Sampler": "episode count",
}


def on_files(files, config):
    for source, page in OUTSIDE.items():
        text = (ROOT / source).read_text(encoding="utf-8")
        content = notebook(text) if source.endswith(".ipynb") else text.replace("](docs/", "](")
        files.append(File.generated(config, page, content=content))


def on_page_markdown(markdown, page, **_):
    for source, target in OUTSIDE.items():
        markdown = re.sub(rf"\]\((\.\./)?{re.escape(source)}", f"]({target}", markdown)
    if generate := REFERENCE.get(page.file.src_uri):
        markdown = "\n\n".join([markdown, *generate()])
    return markdown


def notebook(text):
    sources = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(text)["cells"]]
    return "\n\n".join(f"```python\n{own}\n```" if kind == "code" else own for kind, own in sources)


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        context = typer.Context(command, info_name=f"fsl-wfrm {name}")
        yield f"## {name}"
        yield command.help
        yield f"```text\n{command.get_usage(context)}\n```"
        rows = ["| Argument | Meaning |", "|---|---|"]
        for flag, meaning in filter(None, (own.get_help_record(context) for own in command.params)):
            rows.append(f"| `{flag}` | {html.escape(meaning, quote=False)} |")
        yield "\n".join(rows)


def public_names():
    for module, title in PUBLIC.items():
        yield f"## {title}"
        yield f"Import these from `{module}`."
        for name in sorted(import_module(module).__all__, key=str.lower):
            own, options = getattr(import_module(module), name), {}
            if name in MEMBERS:
                options["members"] = MEMBERS[name].split()
            elif is_dataclass(own) and not isabstract(own):  # Only its settings are for users.
                options["members"] = [field.name for field in fields(own)]
            yield f"::: {module}.{name}\n    options: {json.dumps(options)}"


def algorithms():
    for name, algorithm in ALGORITHMS.items():
        kind = type(algorithm)
        members = [field.name for field in fields(kind)]
        members += [own for own in vars(kind) if own == "space" or own.startswith("recipe_")]
        options = {"members": members, "show_if_no_docstring": True, "heading_level": 4}
        options |= {"show_root_heading": False, "show_root_toc_entry": False}
        options |= {"merge_init_into_class": False, "separate_signature": False}
        yield f"## {name}"
        yield import_module(kind.__module__).__doc__
        yield f"::: {kind.__module__}.{kind.__name__}\n    options: {json.dumps(options)}"


REFERENCE = {
    "reference/commands.md": commands,
    "reference/api.md": public_names,
    "reference/algorithms.md": algorithms,
}
