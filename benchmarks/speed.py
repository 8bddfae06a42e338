"""Time a fine-tuning step against the plain loop, PEFT's LoRA and the machine's ceiling.

Contenders take turns on the same episode, in one process, and each time is a median. Pixels are
random, since the time does not depend on them.
"""

import argparse
import json
import sys
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median

import psutil
import timm
import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # So that it also runs as a plain script.

from benchmarks.contenders import Ceiling, PeftLoRA, Plain, timm_model
from fsl_wfrm.backbones import Backbone, load_backbone
from fsl_wfrm.backbones.plainvit import Conventions
from fsl_wfrm.backbones.vit import ViTEncoder
from fsl_wfrm.fewshot.finetune import Tuner, fine_tune
from fsl_wfrm.fewshot.methods.choosing import choose_method
from fsl_wfrm.fewshot.methods.method import METHODS
from fsl_wfrm.report.tables import markdown
from fsl_wfrm.runtime.devices import (
    PRECISIONS,
    choose_device,
    choose_precision,
    device_name,
    own_modes,
    synchronize,
)
from fsl_wfrm.runtime.memory import parse_size, spare_bytes

RIVALS = ("ett", "eager", "plain", "peft")
QUICK_EPISODE_SECONDS = 20


def step_flops(encoder: ViTEncoder, way: int) -> int:
    """One image's products in our step, forward and backward, leaving out any replay."""
    tokens, width, blocks = encoder.token_count, encoder.width, encoder.depth - 1
    linear = 2 * tokens * width * (4 * width + 2 * encoder.hidden_width)
    attention = 4 * tokens * (tokens + way) * width
    last_keys, first_qkv = 4 * tokens * width**2, 6 * tokens * width**2
    return blocks * (2 * linear + 3 * attention) + 2 * last_keys - first_qkv


def seconds(work: Callable[[], object], device: torch.device) -> float:
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that the whole process holds on `device` during `work`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device)
    spare_bytes(device, None)  # Hands back what the previous contender freed.
    process, done, samples = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not samples or not done.wait(0.005):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return max(samples)


def graph_bytes(rival: Plain | PeftLoRA) -> int:
    """What autograd would keep for the whole batch, from what a second image adds."""
    storages: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    totals = []
    for count in (1, 2):
        storages.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            rival.features(rival.images[:count])
        totals.append(sum(storages.values()))
    return (totals[1] - totals[0]) * len(rival.images)


def measure(
    backbone: Backbone, encoder: ViTEncoder, count: int, options: argparse.Namespace
) -> dict:
    device, size, limit = encoder.device, encoder.image_size, parse_size(options.max_memory)
    way = min(50, max(5, count // 10))
    labels = (torch.arange(count) % way).to(device)
    pixels = torch.randint(256, (count + 10 * way, size, size, 3), dtype=torch.uint8)

    support = pixels[:count]
    ours = Tuner(encoder, METHODS["wfrm"], support, labels, seed=0, max_memory=limit)
    contenders = {"ours": ours, "ceiling": Ceiling(device, encoder.dtype, options.ceiling_size)}
    if "ett" in options.against:
        contenders["ett"] = Tuner(encoder, METHODS["ett"], support, labels, 0, ours.chunking)
    if options.compile == "on" and "eager" in options.against:
        eager = ViTEncoder(backbone, size, device, encoder.dtype)
        contenders["eager"] = Tuner(eager, METHODS["wfrm"], support, labels, 0, ours.chunking)
    notes = []
    for name in [name for name in ("plain", "peft") if name in options.against]:
        if name == "peft" and not find_spec("peft"):
            notes.append("peft is not installed")
            continue
        mean, std = torch.tensor([backbone.conventions.mean, backbone.conventions.std])
        images = ((pixels[:count] / 255 - mean) / std).permute(0, 3, 1, 2).contiguous().to(device)
        model = timm_model(backbone, size, device)
        if name == "plain":
            rival = Plain(model, ours, images, labels)
        else:
            rival = PeftLoRA(model, images, labels, encoder.dtype)
        if 1.3 * (needed := graph_bytes(rival)) < spare_bytes(device, None):
            contenders[name] = rival
        else:
            notes.append(
                f"{name} does not fit in memory: its activations take {needed / 1e9:.0f} GB"
            )
        del images, model, rival

    losses = {}  # The first step warms up, and is the one whose memory is watched.
    peaks = {
        name: peak_bytes(lambda n=name, c=contender: losses.update({n: float(c.step())}), device)
        for name, contender in contenders.items()
    }
    tolerance = 0.03 if encoder.dtype.itemsize == 2 else 1e-3
    if "plain" in losses and not abs(losses["ours"] / losses["plain"] - 1) < tolerance:
        sys.exit(f"The plain loop's loss is {losses['plain']}, but ours is {losses['ours']}.")
    if options.compile == "on" and not encoder.is_compiled:
        notes.append("compiling failed, so ours is eager")
    rounds = [
        {name: seconds(contender.step, device) for name, contender in contenders.items()}
        for _ in range(options.rounds)
    ]
    times = {name: median(turn[name] for turn in rounds) for name in contenders}
    ceiling = contenders["ceiling"].flops / min(turn["ceiling"] for turn in rounds)
    del times["ceiling"], peaks["ceiling"]

    def over_ours(name: str) -> float | None:
        return median(turn[name] / turn["ours"] for turn in rounds) if name in times else None

    def episode() -> None:
        method = choose_method("wfrm", steps=options.steps)
        fitted = fine_tune(encoder, method, support, labels, max_memory=limit)
        fitted.logits(fitted.features(encoder, pixels[count:], limit))

    quick = options.steps * times["ours"] < QUICK_EPISODE_SECONDS and not options.quick
    # A GPU's first episode also loads kernels and pins memory, so the best of three counts.
    repeats = 3 if device.type == "cuda" else int(quick)
    return {
        "support_images": count,
        "way": way,
        "seconds_per_step": times,
        "seconds_per_episode": min(
            (seconds(episode, device) for _ in range(repeats)), default=None
        ),
        "peak_gb": {name: peak / 1e9 for name, peak in peaks.items()},
        "images_replayed": max(0, count - ours.chunking.held),
        "speedup_vs_eager": over_ours("eager"),
        "speedup_vs_plain": over_ours("plain"),
        "speedup_vs_peft": over_ours("peft"),
        "wfrm_over_ett": 1 / over_ours("ett") if "ett" in times else None,
        "ceiling_gflops": ceiling / 1e9,
        "ceiling_share": count * step_flops(encoder, way) / times["ours"] / ceiling,
        "compiled": encoder.is_compiled,
        "notes": notes,
    }


def table(results: list[dict]) -> str:
    lines = [["Support images", *(str(result["support_images"]) for result in results)]]

    def add(title: str, key: str, style: str, name: str | None = None) -> None:
        values = [result[key].get(name) if name else result[key] for result in results]
        if any(value is not None for value in values):
            lines.append([title, *("" if v is None else format(v, style) for v in values)])

    for name in ("ours", "eager", "plain", "peft"):
        add(f"Seconds a step, {name}", "seconds_per_step", ".3g", name)
    add("Seconds an episode, ours", "seconds_per_episode", ".3g")
    for name in ("ours", "eager", "plain", "peft"):
        add(f"Peak GB, {name}", "peak_gb", ".2f", name)
    add("Speed-up over eager", "speedup_vs_eager", ".2f")
    add("Speed-up over plain", "speedup_vs_plain", ".2f")
    add("Speed-up over PEFT", "speedup_vs_peft", ".2f")
    add("WFRM's time over eTT's", "wfrm_over_ett", ".3f")
    add("Ceiling, GFLOP/s", "ceiling_gflops", ".0f")
    add("Share of the ceiling", "ceiling_share", ".0%")
    notes = [f"At {r['support_images']} images, {note}." for r in results for note in r["notes"]]
    return "\n".join([markdown(lines, left=1), *notes])


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="25 images, in under a minute")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--support", type=int, nargs="+", default=[25, 100, 500])
    parser.add_argument("--against", nargs="*", choices=RIVALS, default=RIVALS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--backbone", default="dinov2-small", help="as for evaluate, or random:TIMM_ARCHITECTURE"
    )
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", choices=("on", "off"), default="off")
    parser.add_argument("--steps", type=int, default=40, help="in the whole episode that is timed")
    parser.add_argument("--ceiling-size", type=int, help="the side of the ceiling's matrices")
    parser.add_argument("--max-memory")
    options = parser.parse_args(arguments)
    if options.quick:
        options.support, options.against, options.rounds = [25], ["plain", "peft"], 1

    torch.manual_seed(0)
    if options.backbone.startswith("random:"):
        model = timm.create_model(options.backbone.removeprefix("random:"), num_classes=0)
        backbone = Backbone(options.backbone, model.eval().requires_grad_(False), Conventions())
    else:
        backbone = load_backbone(options.backbone)
    device = choose_device(options.device)
    precision = choose_precision(options.precision, device)
    encoder = ViTEncoder(backbone, options.image_size, device, PRECISIONS[precision])
    if options.compile == "on":
        encoder.compile()
    with own_modes(device):
        results = [measure(backbone, encoder, count, options) for count in options.support]

    setting = {
        "hardware": device_name(device),
        "torch": torch.__version__,
        "backbone": options.backbone,
        "image_size": options.image_size,
        "precision": precision,
        "compile": options.compile,
    }
    if options.json:  # The first size's figures stand at the top level too.
        print(json.dumps(setting | results[0] | {"sizes": results}, indent=2))
    else:
        print("; ".join(f"{key} {value}" for key, value in setting.items()))
        print(table(results))


if __name__ == "__main__":
    main()
