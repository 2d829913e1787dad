"""Discovers the host's GPUs, and derives the instance types that the cluster offers from them."""

import logging
import platform
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import pynvml

from fnplane_contracts.errors import Misconfigured
from fnplane_contracts.workloads import Gpu, InstanceType

log = logging.getLogger(__name__)

CPU = "CPU"
_CPU_INSTANCES = 64
_PROVIDER = "NCP"


@dataclass(frozen=True)
class GpuDevice:
    """One GPU of the host, real or fake."""

    id: str
    """The value that selects this GPU in `CUDA_VISIBLE_DEVICES`.

    For a real GPU this is its UUID. An index would be unreliable, because CUDA and NVML number GPUs differently.
    """
    name: str
    memory_gib: int | None = None
    driver: str | None = None


def short_gpu_name(product: str) -> str:
    """Return NVCF's name for a GPU: H100 for "NVIDIA H100 80GB HBM3", RTX4090 for "NVIDIA GeForce RTX 4090"."""
    words = [
        word
        for word in re.findall(r"[A-Z0-9]+", product.upper())
        if word not in ("NVIDIA", "GEFORCE", "TESLA", "QUADRO")
    ]
    name, *rest = words or ["GPU"]
    if name in ("RTX", "GTX"):
        for word in rest:
            name += word
            if any(character.isdigit() for character in word):
                break
    return str(name[:22])


def discover_devices(indexes: Collection[int] | None) -> list[GpuDevice]:
    """Return the host's GPUs as NVML reports them. If `indexes` is given, return only the GPUs at those indexes.

    The list is empty on a host without NVIDIA's driver. Raises `Misconfigured` if a requested GPU is missing or broken.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if indexes:
            raise Misconfigured(f"--gpus: NVML finds no GPU on this machine ({error}).") from error
        log.debug("No GPU: %s", error)
        return []
    try:
        present = range(pynvml.nvmlDeviceGetCount())
        if missing := set(indexes or ()) - set(present):
            raise Misconfigured(f"--gpus: there is no GPU {min(missing)}; this machine has {len(present)}.")
        return [_describe_device(index) for index in present if indexes is None or index in indexes]
    except pynvml.NVMLError as error:
        raise Misconfigured(f"NVML cannot describe a GPU ({error}). Choose the working ones with --gpus.") from error
    finally:
        pynvml.nvmlShutdown()


def _describe_device(index: int) -> GpuDevice:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = round(pynvml.nvmlDeviceGetMemoryInfo(handle).total / 2**30)
    except pynvml.NVMLError_NotSupported:  # The GPU shares the host's memory.
        memory = None
    name = short_gpu_name(pynvml.nvmlDeviceGetName(handle))
    return GpuDevice(pynvml.nvmlDeviceGetUUID(handle), name, memory, pynvml.nvmlSystemGetDriverVersion())


def fake_devices(counts: Mapping[str, int]) -> list[GpuDevice]:
    """Return simulated GPUs. `counts` maps each GPU name, such as `H100`, to how many to simulate."""
    names = [name for name, count in counts.items() for _ in range(count)]
    return [GpuDevice(str(index), name) for index, name in enumerate(names)]


class GpuInventory:
    """The host's GPUs, grouped by name."""

    def __init__(self, devices: list[GpuDevice], *, is_fake: bool = False) -> None:
        self.total = len(devices)
        self.is_fake = is_fake
        self._devices: dict[str, list[GpuDevice]] = defaultdict(list)
        for device in devices:
            self._devices[device.name].append(device)

    def offer(self) -> list[Gpu]:
        """Return the list of GPU models that this host offers, each with its capacity and instance types.

        The list also has an entry for instances that use no GPU.
        """
        cpu = _instance_type(f"{_PROVIDER}.{CPU}", 1, "No GPU")
        return [Gpu(name=CPU, capacity=_CPU_INSTANCES, instance_types=[cpu]), *map(_gpu_offer, self._devices.values())]

    def pick_free(self, gpu: str, count: int, taken: Collection[str]) -> list[str] | None:
        """Return the ids of `count` GPUs of the model `gpu` that are not in `taken`, or None if too few are free.

        If `gpu` is `CPU`, the instance needs no GPU, and the list is empty.
        """
        if gpu == CPU:
            return []
        free = [device.id for device in self._devices.get(gpu, ()) if device.id not in taken]
        return free[:count] if len(free) >= count else None


def _gpu_offer(devices: list[GpuDevice]) -> Gpu:
    """Return the capacity and instance types of a group of identical GPUs.

    There is an instance type for 1, 2, 4 and so on of the GPUs, and one that uses all of them.
    """
    first, total = devices[0], len(devices)
    counts = sorted({2**power for power in range(total.bit_length())} | {total})
    types = [
        _instance_type(f"{_PROVIDER}.GPU.{first.name}", count, f"{count} x {first.name}").changed(
            gpu_memory=f"{first.memory_gib * count}Gi" if first.memory_gib else None, driver_version=first.driver
        )
        for count in counts
    ]
    return Gpu(name=first.name, capacity=total, instance_types=types)


def _instance_type(value: str, count: int, description: str) -> InstanceType:
    return InstanceType(
        name=f"{value}_{count}x",
        value=value,
        description=description,
        default=count == 1,
        gpu_count=count,
        cpu_arch=platform.machine(),
        os=platform.system().lower(),
    )
