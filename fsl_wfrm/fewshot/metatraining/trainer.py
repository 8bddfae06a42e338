"""Episodic training of a whole backbone: its steps, its validation and its resumable state."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsl_wfrm.adapters.adapter import Setup, class_means
from fsl_wfrm.adapters.weights import AllWeights
from fsl_wfrm.backbones import Encoder, make_encoder
from fsl_wfrm.backbones.adaptation import Weights
from fsl_wfrm.backbones.backbone import Backbone
from fsl_wfrm.backbones.plainvit import build_vit
from fsl_wfrm.episodes import Episode, Store
from fsl_wfrm.errors import DivergenceError
from fsl_wfrm.fewshot.chunks import Chunking
from fsl_wfrm.fewshot.evaluation.episodes import Scorer, Task
from fsl_wfrm.fewshot.metatraining.recipes import MetaRecipe
from fsl_wfrm.fewshot.metatraining.sources import ValidationEpisodes
from fsl_wfrm.fewshot.methods.instant import Instant
from fsl_wfrm.fewshot.methods.method import Method
from fsl_wfrm.fewshot.methods.zeroshot import NamedHead
from fsl_wfrm.model.readout import cosine_logits
from fsl_wfrm.runtime.devices import upload
from fsl_wfrm.runtime.progress import Meter, ignore_progress


class MetaTrainer:
    """A step on each episode's query loss under `method`, whose head has no parameters."""

    def __init__(
        self,
        backbone: Backbone,
        encoder: Encoder,
        method: Method,
        recipe: MetaRecipe,
        max_memory: int | None,
    ) -> None:
        self.backbone, self.encoder, self.method = backbone, encoder, method
        self.recipe, self.max_memory = recipe, max_memory
        self.adapter = AllWeights().start(Setup(encoder, (), torch.empty(0), torch.Generator()))
        self.parameters = list(self.adapter.parameters())
        self.scale: nn.Parameter | None = None
        if recipe.learned_scale is not None:
            start = torch.tensor(recipe.learned_scale, dtype=encoder.stream_dtype)
            self.scale = nn.Parameter(start.to(encoder.device))
            self.parameters.append(self.scale)
        self.optimiser = recipe.optimiser(self.parameters)
        with torch.no_grad():
            self.chunking = Chunking.plan(encoder, self.adapter(), max_memory)
        self.done = 0
        self.validations: dict[int, float] = {}
        """Accuracy in percent, by the number of episodes done."""
        self.best: Weights = {}

    @property
    def selected(self) -> int:
        """The earliest of the best."""
        return max(self.validations, key=lambda done: (self.validations[done], -done))

    def step(self, episode: Episode, pixels: Tensor, lr: float) -> float:
        """Learn from an episode's support and query images, in that order. Returns the loss."""
        labels, query_labels = (
            upload(torch.tensor(own), self.encoder.device)
            for own in (episode.support_labels, episode.query_labels)
        )

        def loss_of(features: Tensor) -> Tensor:
            support, queries = features.split([len(labels), len(query_labels)])
            if self.scale is not None:
                prototypes = class_means(support, labels, len(episode.classes))
                cosines = cosine_logits(queries, prototypes, 1.0)
                return F.cross_entropy(self.scale * cosines, query_labels)
            assert not isinstance(self.method.head, Instant | NamedHead)
            head = self.method.head.start(support, labels, torch.Generator())
            return head.loss(queries, query_labels, support)

        def gradients() -> Tensor:
            self.optimiser.zero_grad()
            return self.chunking.backpropagate_through(
                self.adapter(), self.encoder.encode, loss_of, pixels
            )

        with torch.enable_grad():
            loss = self.chunking.attempt(gradients)
        length = nn.utils.clip_grad_norm_(self.parameters, self.recipe.max_gradient_norm)
        if not (loss + length).isfinite():
            raise DivergenceError(f"The loss is not finite at episode {self.done + 1}. Lower --lr.")
        self.optimiser.param_groups[0]["lr"] = lr
        self.optimiser.step()
        self.done += 1
        return float(loss)

    def validate(self, validation_episodes: ValidationEpisodes) -> None:
        """Score the weights as `evaluate` would, and keep them if they are the best yet."""
        old, edits = self.encoder, self.adapter().edits
        weights = {name: value.detach().to("cpu", copy=True) for name, value in edits.items()}
        model = build_vit(self.backbone.name, weights, self.backbone.conventions)
        encoder = make_encoder(
            replace(self.backbone, model=model), old.image_size, old.device, old.dtype
        )
        try:
            self.validations[self.done] = fmean(
                self._accuracy(encoder, *each) for each in validation_episodes
            )
        except DivergenceError as error:
            if not self.done:
                raise
            raise DivergenceError(
                f"The predictions are not finite after episode {self.done}. Lower --lr."
            ) from error
        if self.selected == self.done:
            self.best = weights

    def _accuracy(self, encoder: Encoder, store: Store, episodes: Sequence[Episode]) -> float:
        tasks = [Task(episode, {"validation": self.method}, seed=0) for episode in episodes]
        silent = Meter("", 0, ignore_progress)
        scores = Scorer(store, tasks, encoder, self.max_memory, silent)
        return fmean(score.accuracy for score in scores)

    def state(self) -> dict[str, Any]:
        return {
            "adapter": self.adapter.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "scale": self.scale,
            "done": self.done,
            "validations": self.validations,
            "best": self.best,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.adapter.load_state_dict(state["adapter"])
        if self.scale is not None:
            self.scale.detach().copy_(state["scale"].detach())
        self.optimiser.load_state_dict(state["optimiser"])
        self.done, self.validations, self.best = state["done"], state["validations"], state["best"]
