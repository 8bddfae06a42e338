"""Add a run's scores to a folder that is fit to commit: one log, with no features and no paths.

That folder is itself a run, so `fsl-wfrm report` reads it, and a copy of it can be extended.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from fsl_wfrm import InputError
from fsl_wfrm.results import load_run
from fsl_wfrm.results.log import Log, read_scores
from fsl_wfrm.results.manifest import FILE_NAME


def keep(source: Path, kept: Path) -> int:
    """How many scores were new. A score that is already kept stays as it is."""
    run = load_run(kept, source) if (kept / FILE_NAME).exists() else load_run(source)
    if run.manifest.is_dg:
        raise InputError(f"{source} is a run of `dg`. Give a run of few-shot episodes.")
    launches = []
    for launch in run.manifest.launches:
        stores = [Path(store).name for store in launch["stores"]]
        launch = launch | {"backbone": Path(launch["backbone"]).name, "stores": stores}
        if launch not in launches:
            launches.append(launch)
    kept.mkdir(parents=True, exist_ok=True)
    replace(run.manifest, launches=launches).write(kept)

    known, log = {score.key for score in read_scores(kept)}, Log(kept, "episodes-kept.jsonl")
    new = [score for score in run.scores if score.key not in known]
    for score in new:
        log.append(replace(score, features=None))
    return len(new)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("kept", type=Path)
    options = parser.parse_args(arguments)
    try:
        print(f"Added {keep(options.run, options.kept)} scores to {options.kept}.")
    except InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
