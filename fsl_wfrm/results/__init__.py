"""The run folder: its manifest, its log, and reading it back. Nothing here needs torch."""

from pathlib import Path

from fsl_wfrm.errors import InputError
from fsl_wfrm.results.domains import DomainRun
from fsl_wfrm.results.log import read_scores, read_trials
from fsl_wfrm.results.manifest import Manifest
from fsl_wfrm.results.run import Run
from fsl_wfrm.runtime.arguments import StrPath

__all__ = ["Run", "load_run"]


def load_run(folder: StrPath, *more: StrPath) -> Run:
    """Read a run `folder`, merged with any `more` that were made under the same settings."""
    paths = [Path(path) for path in (folder, *more)]
    manifest = Manifest.read(paths[0])
    for path in paths[1:]:
        other = Manifest.read(path)
        if differences := manifest.differences(other):
            raise InputError(
                f"{path} cannot be merged with the runs before it: {'; '.join(differences)}. "
                "Report them separately."
            )
        manifest = manifest.merged(other)
    if manifest.is_dg:
        return DomainRun(manifest, (trial for path in paths for trial in read_trials(path)))
    return Run(manifest, (score for path in paths for score in read_scores(path)))
