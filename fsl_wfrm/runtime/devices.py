"""Choosing a device and the precision of its matrix products, and working on it."""

import logging
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, backends

from fsl_wfrm.errors import DivergenceError, InputError, explaining_memory, require_choice

logger = logging.getLogger(__name__)

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
OVERFLOW = "Numbers above 65504 overflow in float16, so try --precision fp32 first."
_GPUS = {"cuda": "CUDA GPU", "mps": "Apple GPU"}


def choose_device(name: str | torch.device) -> torch.device:
    """Resolve "auto", "cpu", "cuda", "cuda:N" or "mps". Being untested, mps is never "auto"."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if kind not in _GPUS or (colon and not index.isdecimal()):
        raise InputError(f'Unknown device "{name}". Choose from: auto, cpu, cuda, cuda:N, mps.')
    if not torch.get_device_module(kind).is_available():
        built = getattr(backends, kind).is_built()
        cause = f"finds no {_GPUS[kind]}" if built else f"was built without {_GPUS[kind]} support"
        raise InputError(f"--device {name} was requested, but PyTorch {cause}. Use --device cpu.")
    count = torch.accelerator.device_count()
    if not index and "LOCAL_RANK" in os.environ:  # torchrun's workers are dealt out to the GPUs.
        index = str(int(os.environ["LOCAL_RANK"]) % count)
    if index and int(index) >= count:
        raise InputError(f"There is no GPU {name}. Choose from {kind}:0 to {kind}:{count - 1}.")
    device = torch.device(kind, int(index) if index else torch.accelerator.current_device_index())
    if kind == "cuda" and torch.version.cuda:
        _require_kernels(device)
    return device


def _require_kernels(device: torch.device) -> None:
    """Without this, the first launch fails with "no kernel image is available"."""
    major, minor = torch.cuda.get_device_capability(device)
    built = [int(name.split("_")[1].rstrip("af")) for name in torch.cuda.get_arch_list()]
    if built and 10 * major + minor < min(built):
        raise InputError(
            f"This build of PyTorch has no kernels for the {device_name(device)}, whose compute "
            f"capability is {major}.{minor}: it needs {min(built) / 10}. Install torch and "
            "torchvision built for CUDA 12.6, as pytorch.org/get-started describes, or use "
            "--device cpu."
        )


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, without waiting for the work that a CUDA GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu:
        # An expanded tensor cannot be pinned, since the copy would keep its strides.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def synchronize(device: torch.device) -> None:
    """Wait for queued work, as a clock must before it is read."""
    if is_gpu(device):
        torch.accelerator.synchronize(device)


@contextmanager
def own_modes(device: torch.device) -> Iterator[None]:
    """Set aside the caller's autocast, inference mode, TF32, attention kernel and current GPU.

    All our work on a device happens in here, so this also explains memory running out anywhere.
    """
    with ExitStack() as stack:
        remedy = "Free some, lower --image-size, or use fewer images or workers"
        stack.enter_context(explaining_memory(f"the work on {device}", remedy))
        if is_gpu(device):
            stack.enter_context(torch.accelerator.device_index(device.index))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(_whole_float32())
        # cuDNN's attention builds a plan for each new shape, and most episodes bring one.
        if device.type == "cuda" and backends.cuda.cudnn_sdp_enabled():
            stack.callback(backends.cuda.enable_cudnn_sdp, True)
            backends.cuda.enable_cudnn_sdp(False)
        yield


@contextmanager
def explaining_overflow(dtype: torch.dtype) -> Iterator[None]:
    """In float16, what is not finite may have overflowed, whatever else its message suspects."""
    try:
        yield
    except DivergenceError as error:
        if dtype != torch.float16:
            raise
        raise DivergenceError(f"{error} {OVERFLOW}") from error


@contextmanager
def overriding(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one of torch's global settings another value for a while."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _whole_float32() -> Iterator[None]:
    """Float32 products keep all their digits, whatever either of torch's interfaces says."""
    root: Any = backends
    products = [root.cuda.matmul, root.mkldnn.matmul]
    with ExitStack() as stack:
        # Parents come first, so that a setting which inherits its value goes on inheriting it.
        for owner in [root, root.cudnn, *products, root.cudnn.conv, root.mkldnn.conv]:
            if owner.fp32_precision != "ieee":
                stack.enter_context(overriding(owner, "fp32_precision", "ieee"))
        # The older interface keeps a value of its own, and torch raises when the two disagree.
        if (older := torch.get_float32_matmul_precision()) != "highest":
            for owner in products:
                stack.callback(setattr, owner, "fp32_precision", "ieee")
            stack.callback(torch.set_float32_matmul_precision, older)
            torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def readable_tf32() -> Iterator[None]:
    """For torch.export, which reads cuDNN's older switch. That raises if the newer ones differ."""
    cudnn: Any = backends.cudnn
    with ExitStack() as stack:
        try:
            _ = cudnn.allow_tf32
        except RuntimeError:
            for owner in (cudnn.conv, cudnn.rnn):
                stack.callback(setattr, owner, "fp32_precision", owner.fp32_precision)
            cudnn.allow_tf32 = True  # This sets all three.
        yield


@contextmanager
def own_random_stream(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Afterwards, torch's random streams are as they were before."""
    with torch.random.fork_rng([device] if is_gpu(device) else [], device_type=device.type):
        if seed is not None:
            seed_streams(device, seed)
        yield


def seed_streams(device: torch.device, seed: int) -> None:
    """Seed the CPU's stream and this device's, but no other GPU's."""
    torch.default_generator.manual_seed(seed)
    if is_gpu(device):
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(seed)


def fast_precisions(device: torch.device) -> list[str]:
    """Those that the hardware multiplies itself, the best first. PyTorch also emulates the rest."""
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        tensor_cores = {"bf16": capability >= (8, 0), "fp16": capability >= (7, 0)}
        return [*filter(tensor_cores.get, tensor_cores), "fp32"]
    if is_gpu(device):
        return ["fp32", "fp16", "bf16"]
    return ["bf16", "fp32"] if _cpu_capabilities().get("avx512_bf16") else ["fp32"]


def has_bfloat16(device: torch.device) -> bool:
    return "bf16" in fast_precisions(device)


def choose_precision(name: str, device: torch.device, stored: str | None = None) -> str:
    """Resolve "auto" to "bf16", "fp16" or "fp32". Work that has begun keeps the `stored` one."""
    require_choice("precision", name, ["auto", *PRECISIONS])
    fast = fast_precisions(device)
    if name == "auto":
        return stored if stored in fast else fast[0]
    if name not in fast:
        logger.warning("This %s is slow in %s, so %s is faster.", device.type, name, fast[0])
    return name


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if is_gpu(device):
        return _GPUS[device.type]
    name = _cpu_capabilities().get("cpu_name") or platform.machine()
    return f"{name} CPU, {torch.get_num_threads()} thread(s)"


def _cpu_capabilities() -> Mapping[str, object]:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    return {"avx512_bf16": torch.cpu._is_avx512_bf16_supported()}
