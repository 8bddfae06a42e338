"""episodes."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from fsl_wfrm.cli import options
from fsl_wfrm.cli.expand import takes
from fsl_wfrm.cli.terminal import show_progress
from fsl_wfrm.settings import Sampling


@takes(Sampling)
def episodes(
    store: Annotated[Path, Argument(help="A store, class folders, a zip or a list.")],
    episodes: options.Episodes = None,
    paper: options.Paper = False,
    config: options.Config = None,
    **flags: Any,
) -> None:
    """Print the episodes that `evaluate` would draw, one JSON object a line."""
    from fsl_wfrm.episodes import Sampler, open_store
    from fsl_wfrm.episodes.opening import source_for
    from fsl_wfrm.episodes.sampling import default_image_sampling

    if flags["image_sampling"] is None:
        flags["image_sampling"] = default_image_sampling(paper, flags["disjoint"])
    store = source_for(flags["protocol"], store)
    with show_progress() as progress, open_store(store, progress) as opened:
        sampler = Sampler(opened, **flags)
    for index in range(sampler.count(episodes)):
        print(json.dumps(asdict(sampler.episode(index))))
