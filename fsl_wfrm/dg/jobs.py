"""One configuration, trained on the sources and only then scored on its targets."""

import hashlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fsl_wfrm.dg.configurations import Values
from fsl_wfrm.dg.domains.batches import Split
from fsl_wfrm.dg.network.extractor import Extractor
from fsl_wfrm.dg.network.frozen import folded_readout
from fsl_wfrm.dg.network.network import Network
from fsl_wfrm.dg.network.scoring import (
    CLASSIFIERS,
    accuracy_on,
    count_correct,
    features_of,
    sampled_components,
)
from fsl_wfrm.dg.selection import LEAVE_ONE_OUT, SOURCE, side_trainings, train_and_choose
from fsl_wfrm.dg.trainer import State, Trained, Trainer, Training
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.model.file import save_model
from fsl_wfrm.model.model import Model
from fsl_wfrm.results.domains import model_path, row_name
from fsl_wfrm.results.log import Trial, read_trials
from fsl_wfrm.results.manifest import ALL_DOMAINS
from fsl_wfrm.results.recorder import Recorder
from fsl_wfrm.runtime.arguments import as_json
from fsl_wfrm.runtime.checkpoint import Checkpoint
from fsl_wfrm.runtime.progress import Meter

logger = logging.getLogger(__name__)


def suffixes(rules: Sequence[str], heterogeneous: bool) -> list[str]:
    """What tells apart the rows that one training gives."""
    return list(CLASSIFIERS) if heterogeneous else ["" if r == SOURCE else r for r in rules]


@dataclass(frozen=True)
class Job:
    method: str
    index: int
    """Of the seed."""
    number: int
    """Of the configuration."""
    values: Values
    training: Training
    targets: tuple[Split, ...]
    """With none, the sources' validation images are scored."""
    copies: dict[str, int]
    """For each target, how many of its scored images are also in a source."""
    rules: tuple[str, ...]
    may_fail: bool
    """Whether other configurations are left to choose from, should this one diverge."""

    @property
    def is_untrained(self) -> bool:
        return self.is_probed and not self.training.configuration.algorithm.trains_extractor

    @property
    def is_probed(self) -> bool:
        """Whether its targets have classifiers of their own fitted."""
        return self.training.heterogeneous and bool(self.targets)

    @property
    def target_names(self) -> list[str]:
        return [target.name for target in self.targets] or [ALL_DOMAINS]

    def rows(self) -> list[tuple[str, str]]:
        """Each target, with each name that this job's method has in the report."""
        names = [row_name(self.method, end) for end in suffixes(self.rules, self.is_probed)]
        return [(target, name) for target in self.target_names for name in names]

    def keys(self) -> set[tuple[str, str, int, int]]:
        return {(*row, self.index, self.number) for row in self.rows()}

    def cost(self) -> int:
        """In steps."""
        sides = side_trainings(self.training) if LEAVE_ONE_OUT in self.rules else []
        trainings = [self.training, *sides]
        starts = [training.warm_start() for training in trainings]
        return 0 if self.is_untrained else sum(len(own.steps) for own in trainings + starts if own)

    def __str__(self) -> str:
        values = "".join(f", {name} {value}" for name, value in self.values.items())
        targets = ", ".join(self.target_names)
        return f"{self.method} for {targets}, seed {self.training.seed}{values}"


class Worker:
    """Does jobs, and records each one's trials and models in the run's folder."""

    def __init__(
        self,
        jobs: Sequence[Job],
        extractor: Extractor,
        recorder: Recorder,
        meter: Meter,
        checkpoint_seconds: float,
    ) -> None:
        self.extractor, self.recorder, self.meter = extractor, recorder, meter
        self.checkpoint_seconds = checkpoint_seconds
        self._checkpoints: list[Path] = []
        # So that a warm start that has just been trained is not trained again.
        starts = (job.training.warm_start() for job in jobs)
        self._starts = {start.key() for start in starts if start}
        self._last_start: dict[Hashable, Trained] = {}

    def do(self, job: Job) -> None:
        self.meter.note, goal = str(job), self.meter.done + job.cost()
        try:
            results = list(self._results(job))
        except DivergenceError as error:
            if not job.may_fail:
                raise DivergenceError(f"Training {job} failed. {error}") from error
            logger.warning("Training %s diverged, so it cannot be selected.", job)
            results = [(self._trial(job, *row), None) for row in job.rows()]
        self.meter.advance(goal - self.meter.done)
        for trial, make_model in results:
            if trial.key not in self.recorder.done:
                self._record(job, trial, make_model)
        while self._checkpoints:
            self._checkpoints.pop().unlink(missing_ok=True)

    def _results(self, job: Job) -> Iterator[tuple[Trial, Callable[[], Model] | None]]:
        training, trained = job.training, None
        choices: dict[str, tuple[int, float | None]] = {SOURCE: (0, 0.0)}
        if not job.is_untrained:
            trained, choices = train_and_choose(training, job.rules, lambda t: self._train(job, t))
        network = Trainer(self.extractor, training).network
        for rule, (step, by_sources) in choices.items():
            if trained is not None:
                network.load_state_dict(trained.states[step])
            state = {k: value.to("cpu", copy=True) for k, value in network.state_dict().items()}
            shared = replace(
                self._trial(job, ALL_DOMAINS, job.method),
                criterion=by_sources,
                step=step,
                seconds=round(trained.seconds, 2) if trained else 0.0,
                curves=trained.curves(training.steps) if trained else None,
            )
            for trial in _scored(job, rule, network, shared):
                yield trial, partial(self._model, job, trial, rule, state)

    def _train(self, job: Job, training: Training) -> Trained:
        key = training.key()
        if key in self._last_start:
            self.meter.advance(len(training.steps))
            return self._last_start[key]
        checkpoint, start = self._checkpoint(job, training), None
        stored, first = checkpoint.read(), training.warm_start()
        if first and stored:
            self._checkpoint(job, first)  # No longer needed, but still to be deleted.
            self.meter.advance(len(first.steps))
        elif first:
            warm = self._train(job, first)
            start = warm.states[warm.best()]
        trainer = Trainer(self.extractor, training, start)
        trained = trainer.run(stored, checkpoint, self.meter.advance)
        if key in self._starts:
            self._last_start = {key: trained}
        return trained

    def _checkpoint(self, job: Job, training: Training) -> Checkpoint:
        # Jobs may share a training, but never a file that one of them will delete.
        owner = [job.target_names[0], job.method, job.number, self.recorder.settings]
        name = hashlib.sha256(f"{training.identity()} {owner}".encode()).hexdigest()[:32]
        self._checkpoints.append(self.recorder.folder / "checkpoints" / f"{name}.pt")
        return Checkpoint(self._checkpoints[-1], self.checkpoint_seconds)

    def _trial(self, job: Job, target: str, method: str) -> Trial:
        return Trial(target, method, job.index, job.number, as_json(job.values))

    def _model(self, job: Job, trial: Trial, rule: str, state: State) -> Model:
        training: dict[str, Any] = {
            "method": job.method,
            "settings": job.training.configuration.describe(),
            "sources": [source.name for source in job.training.sources],
            "seed": job.training.seed,
            "selection": rule,
            "step": trial.step,
            "criterion": trial.criterion,
        }
        first, weights = job.training.sources[0], self.extractor.weights
        if first.data.features is not None:  # The backbone was frozen, and ρ a share of this.
            training["feature_length"] = state["extractor.length"].item()
        else:
            body = "extractor.body."
            weights = {k.removeprefix(body): v for k, v in state.items() if k.startswith(body)}
        seen = set(self.extractor.seen)
        if not job.is_untrained:
            seen |= {(source.name, source.data.fingerprint) for source in job.training.sources}
        extractor = replace(self.extractor, weights=weights, seen=tuple(sorted(seen)))
        if job.training.heterogeneous:
            model = extractor.model(None, (), as_json(training))
        else:
            model = extractor.model(folded_readout(state), first.classes, as_json(training))
        return replace(model, decoding=replace(first.data.decoding, truncated=False))

    def _record(self, job: Job, trial: Trial, make_model: Callable[[], Model] | None) -> None:
        """The model comes first, so that a recorded trial is never without it."""
        recorder = self.recorder
        with recorder.lock:
            recorder.require_unchanged()
            rivals = [t for t in read_trials(recorder.folder) if t.key[:3] == trial.key[:3]]
            if make_model is not None and all(trial.merit >= rival.merit for rival in rivals):
                path = model_path(trial, job.training.seed, job.training.heterogeneous)
                save_model(make_model(), recorder.folder / path)
            recorder.append(trial)


def _scored(job: Job, rule: str, network: Network, shared: Trial) -> Iterator[Trial]:
    """The trial of each of the job's rows under this rule."""
    if not job.targets:
        correct = total = 0
        for source, split in enumerate(job.training.sources):
            features = features_of(network, split, split.val)
            correct += count_correct(network, features, split.labels(split.val), source)
            total += len(features)
        method = row_name(job.method, suffixes([rule], False)[0])
        yield replace(shared, method=method, correct=correct, total=total)
    for target in job.targets:
        features = features_of(network, target, target.test)
        trial = replace(
            shared, dataset=target.name, total=len(features), copies=job.copies[target.name]
        )
        if trial.criterion is None:
            trial = replace(trial, criterion=accuracy_on(network, target, target.val))
        if not job.index:
            labels = torch.from_numpy(target.data.domain.labels[target.test])
            trial = replace(trial, features=sampled_components(features, labels))
        for suffix, correct in _hits(job, rule, network, target, features).items():
            yield replace(trial, method=row_name(job.method, suffix), correct=correct)


def _hits(job: Job, rule: str, network: Network, target: Split, features: Tensor) -> dict[str, int]:
    """How many of the target's images are labelled correctly, for each row's suffix."""
    labels = target.labels(target.test)
    if not job.training.heterogeneous:
        return {suffixes([rule], False)[0]: count_correct(network, features, labels)}
    known = features_of(network, target, target.train).cpu().numpy()
    known_labels, unknown = target.labels(target.train).numpy(), features.cpu().numpy()
    return {
        name: int((fit(known, known_labels).predict(unknown) == labels.numpy()).sum())
        for name, fit in CLASSIFIERS.items()
    }
