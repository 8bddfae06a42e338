"""From run folders to a run."""

import os
from pathlib import Path

from fsl_wfrm.errors import InputError
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.log import read_scores, read_trials
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.run import Run


def load_run(folder: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Run:
    """Read a run folder, or several that were made under the same settings."""
    manifest = Manifest.read(Path(folder))
    for path in map(Path, more):
        other = Manifest.read(path)
        if differences := manifest.differences(other):
            raise InputError(
                f"{path} cannot be merged with the runs before it: {'; '.join(differences)}. "
                "Report them separately."
            )
        manifest = manifest.merged(other)
    if manifest.is_dg:
        return DomainRun(manifest, (t for path in (folder, *more) for t in read_trials(Path(path))))
    return Run(manifest, (s for path in (folder, *more) for s in read_scores(Path(path))))
