"""Frozen DINO ViT-S/16 on CIFAR-FS, from lossless images and from JPEGs, enlarged in two ways."""

import argparse
from itertools import product
from pathlib import Path

from fsl_wfrm import evaluate
from fsl_wfrm.episodes import open_store
from fsl_wfrm.report.tables import figure, markdown


def save_as_jpegs(source: Path, folder: Path) -> Path:
    """In the store's order, so that the copy gives the same episodes."""
    with open_store(source) as store:
        for entry, start in zip(store.spec.classes, store.spec.starts, strict=False):
            if entry.split == "test":
                (folder / entry.name).mkdir(parents=True, exist_ok=True)
                for number in range(entry.size):
                    path = folder / entry.name / f"{number:04d}.jpg"
                    store.image(start + number).save(path, quality=75)
    return folder


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a lossless copy of CIFAR-FS, or of its test split")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--backbone", default="dino-vits16")
    options = parser.parse_args(arguments)
    copies = {"PNG": options.data, "JPEG": save_as_jpegs(options.data, options.out / "jpegs")}
    lines = [["Files", "`--resize`", "1 shot", "5 shots"]]
    for files, resize in product(copies, ("bicubic", "bilinear")):
        lines.append([files, f"`{resize}`"])
        for shot in (1, 5):
            run = evaluate(
                copies[files],
                "protonet",
                options.episodes,
                options.out / f"{files}-{resize}-{shot}-shot".lower(),
                way=5,
                shot=shot,
                query=15,
                backbone=options.backbone,
                resize=resize,
            )
            (row,) = run.summary()
            lines[-1].append(figure(row["accuracy"], row["ci95"], ".1f"))
    print(markdown(lines, left=2))


if __name__ == "__main__":
    main()
