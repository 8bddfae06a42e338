"""What `--method auto` keeps: `instant`, unless fine-tuning proves better on held-out groups."""

from dataclasses import replace
from time import monotonic

from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.fewshot.fitting.flags import FitSettings
from fsl_wfrm.fewshot.fitting.tuning import Candidate, Tuning, deal_folds
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.model.calibration import HeldOut
from fsl_wfrm.results.names import SETTINGS
from fsl_wfrm.runtime.devices import is_gpu
from fsl_wfrm.runtime.progress import Progress

GPU_SECONDS = 600
_CHANCE = 0.05
_PASSES_A_STEP = 2.6
_OTHER_PASSES = 5


def candidate(settings: FitSettings) -> str:
    # The rho of wfrm-plus is a share, so a larger one is in the units of wfrm.
    return "wfrm" if isinstance(settings.rho, int | float) and settings.rho > 1 else "wfrm-plus"


def choose(instant: Candidate, tuning: Tuning, seconds_an_image: float) -> tuple[Candidate, str]:
    """The one to keep, and the reason. `seconds_an_image` is what one frozen pass takes."""
    settings, encoder, name = tuning.settings, tuning.frozen.encoder, candidate(tuning.settings)
    method = choose_method(name, **{key: getattr(settings, key) for key in SETTINGS})
    if instant.held_out is None:
        return instant, "nothing can be held out, so nothing would show whether fine-tuning helps"
    ours = _by_group(instant.held_out)
    if not _could_win({}, ours):
        return instant, "it makes too few held-out mistakes for fine-tuning to prove better"
    if lacking := method.lacks(encoder):
        return instant, f"{name} needs {lacking}"

    limit = settings.time_limit
    if limit is None:
        limit = GPU_SECONDS if is_gpu(encoder.device) else 0
    images = len(tuning.features) + sum(int(seen.sum()) for seen, _ in deal_folds(tuning.support))
    seconds = seconds_an_image * images * (_PASSES_A_STEP * method.schedule.steps + _OTHER_PASSES)
    if seconds > limit:
        return instant, (
            f"checking whether {name} is better would take about {seconds:.0f} seconds. "
            f"--time-limit {max(10, round(2 * seconds, -1)):.0f} allows that"
        )

    deadline, report = monotonic() + limit, tuning.progress

    def report_in_time(progress: Progress) -> None:
        if monotonic() > deadline:
            raise TimeoutError
        report(progress)

    tuning = replace(tuning, progress=report_in_time)
    try:
        held_out = tuning.cross_validate(method, lambda part: not _could_win(_by_group(part), ours))
        assert held_out is not None
        theirs = _by_group(held_out)
        comparison = _comparison(name, theirs, instant.name, ours)
        if not _wins(theirs, ours):
            return instant, f"{comparison}, which does not show that {name} is better"
        tuned = tuning.fit(name, method, held_out, calibrate=True)
    except TimeoutError:
        return instant, f"the --time-limit of {limit:g} seconds ran out before {name} was ready"
    except DivergenceError as error:
        return instant, f"{name} failed. {str(error).rstrip('.')}"
    return tuned, f"{comparison}, which is more than chance would give"


def _by_group(held_out: HeldOut) -> dict[int, float]:
    """The share of each group's images that are right."""
    groups, members, sizes = held_out.groups.unique(return_inverse=True, return_counts=True)
    shares = members.bincount(held_out.hits().double()) / sizes
    return dict(zip(groups.tolist(), shares.tolist(), strict=True))


def _wins(theirs: dict[int, float], ours: dict[int, float]) -> bool:
    """By a one-sided sign test over the groups, and on average too."""
    from scipy.special import bdtr  # Slow to import.

    gains = [share - ours[group] for group, share in theirs.items()]
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    return sum(gains) > 0 and bool(bdtr(worse, better + worse, 0.5) < _CHANCE)


def _could_win(so_far: dict[int, float], ours: dict[int, float]) -> bool:
    """If every group that is still to come were right."""
    return _wins(dict.fromkeys(ours, 1.0) | so_far, ours)


def _comparison(name: str, theirs: dict[int, float], base: str, ours: dict[int, float]) -> str:
    tuned, frozen = (100 * sum(own[g] for g in theirs) / len(theirs) for own in (theirs, ours))
    return (
        f"on the same {len(theirs)} held-out groups, {name} scored {tuned:.1f}% and {base} "
        f"{frozen:.1f}%"
    )
