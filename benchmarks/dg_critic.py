"""Three recipes for Feature-Critic on Rotated MNIST's outer targets, each against its own ERM.

Every network is updated `--steps` times. With a warm start, three fifths of those are ERM's, and
the critic then learns alone for as long as another fifth. Every 100 steps, this prints the critic's
weight norm, and the length of its gradient on the extractor as a share of the labels'.
"""

import argparse
from dataclasses import dataclass, replace
from functools import partial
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
    name: str = ""

    def step(self, learner: Learner, batch: Batch, step: int) -> Losses:
        if step == 0 or step % 100 == 99:
            losses, weights = learner.losses(batch), list(learner.network.trainable().values())
            critic, labels = (
                get_total_norm(torch.autograd.grad(loss, weights, retain_graph=True))
                for loss in (self.auxiliary(learner, losses.features, batch), losses.mixed.mean())
            )
            norm = get_total_norm(learner.critic.parameters())
            print(f"{self.name}, step {step + 1}: norm {norm:.2f}, share {critic / labels:.3f}")
        return super().step(learner, batch, step)


COLD = WatchedCritic(name="cold", **FeatureCritic.recipe_options["rotated-mnist"])
WARM = replace(COLD, name="warm", warm_start=True, critic_only_until=1 / 3)
AUTHORS = replace(
    WARM, name="authors", critic_lr=1e-4, virtual_lr=0.0, whole_batch=False, quiet_start=False
)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--warm", action="store_true", help="warm starts, on 32 images a source")
    options = parser.parse_args(arguments)
    train = partial(evaluate_dg, options.mnist, options.out, target="M0,M75", seeds=3)
    train = partial(train, precision="fp32", batch_size=32 if options.warm else None)
    train(algorithm="erm", steps=options.steps)
    if options.warm:
        run = train(algorithm={"authors": AUTHORS, "warm": WARM}, steps=3 * options.steps // 5)
    else:
        rates = {"critic_lr": [1e-6, 1e-5]}
        run = train(algorithm={"cold": COLD}, options=rates, steps=options.steps)
    print(render(run, baseline="erm", published=False))


if __name__ == "__main__":
    main()
