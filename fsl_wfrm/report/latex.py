"""A table as LaTeX that is ready to paste, and names as papers print them."""

import re
from collections.abc import Sequence
from itertools import groupby

from fsl_wfrm.report.tables import Table, printable

_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        '"': "''",
        "±": r"$\pm$",
        "ρ": r"$\rho$",
        "α": r"$\alpha$",
        **{mark: f"{{{mark}}}" for mark in "[*"},  # They would be arguments of the \\ before them.
        **{mark: f"${mark}$" for mark in "<>|"},
        **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    }
)
_SYMBOLS = {"rho": "ρ", "alpha": "α"}
_NAMES = {
    # Few-shot methods and perturbations.
    "protonet": "ProtoNet",
    "protonet-euclidean": "ProtoNet (Euclidean)",
    "instant": "Instant",
    "ett": "eTT",
    "wfrm-plus": "WFRM-plus",
    "ln-tune": "LN-Tune",
    "lora": "LoRA",
    "linear-probe": "Linear probe",
    "pmf": "P>M>F",
    "full": "Full fine-tuning",
    **{name: name.upper() for name in ("wfrm", "fgsm", "fgsm-f", "pgd", "dipa", "url", "tsa")},
    **{f"{name}-pixels": f"{name.upper()} on pixels" for name in ("wfrm", "fgsm", "pgd")},
    "deta": "DETA",
    "zero-shot": "Zero-shot",
    "instant+names": "Instant + names",
    "tip-adapter": "Tip-Adapter",
    "gda": "GDA",
    # Algorithms of domain generalisation.
    **{name: name.upper() for name in ("erm", "sam", "ddaig", "dann", "rsc", "cad", "coral")},
    **{name: name.upper() for name in ("mldg", "swad")},
    **{name: name.title() for name in ("mixup", "transfer", "reptile", "pretrained")},
    "sfa": "SFA-A",
    "eisnet": "EISNet",
    "groupdro": "GroupDRO",
    "vrex": "VREx",
    "causirl": "CausIRL",
    "crossgrad": "CrossGrad",
    "metareg": "MetaReg",
    "feature-critic": "Feature-Critic",
    "feature-critic-flat": "Feature-Critic (flattened)",
    # Backbones.
    "dino-vits16": "DINO ViT-S/16",
    "dinov2-small": "DINOv2 ViT-S/14",
    "alexnet": "AlexNet",
    # Datasets, and the columns after them.
    "ilsvrc_2012": "ImageNet",
    "ilsvrc_2012_v2": "ImageNet (v2 split)",
    "cu_birds": "CUB",
    "quickdraw": "Quick Draw",
    "vgg_flower": "VGG Flower",
    "traffic_sign": "Traffic Sign",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "cifar_fs": "CIFAR-FS",
    "mini_imagenet": "miniImageNet",
    "tiered_imagenet": "tieredImageNet",
    "chestx": "ChestX",
    "crop_disease": "CropDisease",
    "eurosat": "EuroSAT",
    "art_painting": "Art",
    **{name: name.upper() for name in ("dtd", "mscoco", "mnist", "isic")},
    **{name: name.title() for name in ("omniglot", "aircraft", "fungi")},
    **{name: name.title() for name in ("cartoon", "photo", "sketch")},
    "overall": "Mean",
    "overall, published datasets": "Mean, published datasets",
    "average rank": "Rank",
}


def readable(name: str) -> str:
    """lora+wfrm@rho=5 is "LoRA + WFRM (ρ = 5)". A name that is not ours stays as it is."""
    if ending := re.search(r"( \(partial\)| at \d+ pixels)$", name):
        return readable(name[: ending.start()]) + ending[0]
    base, *settings = name.split("@")
    parts = base.split("+")
    if not all(part in _NAMES for part in parts[1:]):
        parts = [base]
    details = []
    for key, equals, value in (setting.partition("=") for setting in settings):
        details.append(f"{_SYMBOLS.get(key, key)} = {value}" if equals else key)
    text = " + ".join(_NAMES.get(part, part) for part in parts)
    return f"{text} ({', '.join(details)})" if details else text


def as_latex(table: Table) -> str:
    """It needs booktabs. With graphicx too, a table that is wider than the line shrinks to fit."""
    left = table.text_columns
    named = [list(map(readable, table.lines[0]))]
    named += [[*map(readable, line[:left]), *line[left:]] for line in table.lines[1:]]
    header, *body = cells = [[_escaped(cell) for cell in line] for line in named]
    for row, column in table.bold:
        cells[row][column] = rf"\textbf{{\boldmath {cells[row][column]}}}"
    spans, rows = table.spans, [_line(line) for line in body]
    if left > 1:  # The first column becomes headings over groups of rows, which saves width.
        spans, header, left, rows = spans[1:], header[1:], left - 1, []
        for name, group in groupby(body, lambda line: line[0]):
            rows += [r"\addlinespace"] if rows else []
            rows.append(_line([rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{name}}}}}"]))
            rows += [_line(line[1:]) for line in group]
    alignment = "l" * left + "r" * (len(header) - left)
    caption = _escaped(f"{table.title}. {table.note}".strip())
    return "\n".join(
        [
            r"\begin{table}  % \usepackage{booktabs,graphicx}",
            r"\centering",
            rf"\caption{{{caption}}}",
            r"\medskip\setlength{\tabcolsep}{4pt}",
            r"\providecommand{\resizebox}[3]{#3}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *_spanning_lines(spans),
            _line(header),
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    )


def _line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _spanning_lines(spans: Sequence[str]) -> list[str]:
    cells, rules, first = [], [], 1
    for heading, group in groupby(spans):
        width = len(list(group))
        cells.append(rf"\multicolumn{{{width}}}{{c}}{{{_escaped(readable(heading))}}}")
        if heading:
            rules.append(rf"\cmidrule(lr){{{first}-{first + width - 1}}}")
        first += width
    return [_line(cells), " ".join(rules)] if cells else []


def _escaped(text: str) -> str:
    text = re.sub(r'"([^"]*)"', r"``\1''", printable(text)).translate(_ESCAPES)
    text = re.sub(r"^-(?=\d)", "$-$", text)
    return re.sub(r"-(?=-)", "-{}", text)  # Two hyphens would be a dash.
