"""Feature-Critic against ERM on Rotated MNIST's outer targets, and whether the critic stays alive.

Every 100 steps, it prints the critic's weight norm, and the length of its gradient on the extractor
as a share of the labels'.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.utils import get_total_norm

from fsl_wfrm import evaluate_dg
from fsl_wfrm.dg.algorithms.base import Learner
from fsl_wfrm.dg.algorithms.featurecritic import FeatureCritic
from fsl_wfrm.dg.domains.batches import Batch
from fsl_wfrm.dg.network.objective import Losses
from fsl_wfrm.report.render import render


@dataclass(frozen=True)
class WatchedCritic(FeatureCritic):
    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        if step == 0 or step % 100 == 99:
            losses, weights = learner.losses(batch), list(learner.network.trainable().values())
            critic, labels = (
                get_total_norm(torch.autograd.grad(loss, weights, retain_graph=True))
                for loss in (self.auxiliary(learner, losses.features, batch), losses.mixed.mean())
            )
            norm = get_total_norm(learner.critic.parameters())
            share = critic / labels
            print(f"rate {self.critic_lr}, step {step + 1}: norm {norm:.2f}, share {share:.3f}")
        return super().step(learner, batch, step)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--shard")
    options = parser.parse_args(arguments)
    run = evaluate_dg(
        options.mnist,
        options.out,
        algorithm={
            "erm": "erm",
            "feature-critic": WatchedCritic(**FeatureCritic.recipe_options["rotated-mnist"]),
        },
        options={"critic_lr": [1e-6, 1e-5]},
        target="M0,M75",
        steps=options.steps,
        seeds=3,
        shard=options.shard,
    )
    print(render(run, baseline="erm", published=False))


if __name__ == "__main__":
    main()
