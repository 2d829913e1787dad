"""The specification of an instance's container, and its translation into Docker's and Podman's APIs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from fnplane_agent.instances.base import StartFailed
from fnplane_contracts.cluster_options import Volume
from fnplane_contracts.launches import Launch

LOOPBACK = "127.0.0.1"

_CAPABILITIES = ["NET_BIND_SERVICE"]
_MAX_LOG_BYTES = 10_000_000
_USABLE_MEMORY_FRACTION = 0.9  # The rest is reserved for the agent, the container engine and the system.
_CPU_TYPE_FRACTION = 0.25
_MACHINE_PIDS, _MIN_PIDS = 65_536, 2048
_CPU_PERIOD = 100_000


@dataclass(frozen=True)
class ResourceLimits:
    """The most that one container may use: CPU in cores, memory in bytes, and a number of processes."""

    cores: float
    memory: int
    pids: int
    oom_score: int
    """The container's `oom_score_adj`, which tells the kernel what to kill when the host runs out of memory.

    Instances without GPUs get a higher score, and so are killed first. The reason is that only they can overcommit the
    host's memory: each may use a fixed fraction of that memory, however many of them are running.
    """

    @classmethod
    def for_instance(cls, cores: int, memory: int, *, gpus: int, total_gpus: int) -> Self:
        """Return the resource limits of an instance that has `gpus` of the host's `total_gpus` GPUs.

        The instance's share of the host's CPU, usable memory and process count equals its share of the GPUs. For an
        instance without GPUs, the share is one quarter. Every instance gets at least one core and `_MIN_PIDS`
        processes.
        """
        fraction = gpus / total_gpus if gpus else _CPU_TYPE_FRACTION
        return cls(
            cores=max(1, cores * fraction),
            memory=int(memory * _USABLE_MEMORY_FRACTION * fraction) >> 20 << 20,
            pids=max(_MIN_PIDS, int(_MACHINE_PIDS * fraction)),
            oom_score=0 if gpus else 500,
        )

    @property
    def cpu_quota(self) -> int:
        return int(self.cores * _CPU_PERIOD)


class Relabel(StrEnum):
    """The SELinux label that Podman gives a mounted directory. The values are Podman's mount options."""

    PRIVATE = "Z"
    """Only this container may use the directory."""
    SHARED = "z"
    """Every container that mounts the directory may use it."""


@dataclass(frozen=True)
class BindMount:
    """A host directory that is mounted in a container."""

    source: Path
    target: str
    writable: bool
    relabel: Relabel | None = None


def volume_mounts(declared: list[Volume], launch: Launch) -> list[BindMount]:
    """Return the bind mounts for the volumes that a function or a task asks for by name.

    `declared` lists the volumes that the cluster's administrator has configured. Raises `StartFailed` if a requested
    volume is not among them, or the account may not mount it. The control plane has already checked both. The agent
    checks again, so that access to its host's disks does not depend on the control plane being right.
    """
    allowed = {volume.name: volume for volume in declared if volume.offer.is_open_to(launch.account)}
    mounts = []
    for mount in launch.volumes:
        volume = allowed.get(mount.name)
        if not (volume and volume.host_path):
            raise StartFailed(f"The cluster has no volume {mount.name} that this account may mount.")
        mounts.append(BindMount(Path(volume.host_path), mount.mount_path, volume.writable))
    return mounts


@dataclass(frozen=True)
class ContainerSpec:
    """An engine-neutral description of the container to create for an instance."""

    name: str
    labels: Mapping[str, str]
    image_id: str
    args: list[str]
    environment: Mapping[str, str] = field(repr=False)
    network: str
    ports: Collection[int]
    mounts: list[BindMount]
    limits: ResourceLimits
    gpus: list[str]
    gpus_are_fake: bool
    podman_log: Path
    entrypoint: list[str] | None = None
    """A command that replaces the image's entry point and its default arguments."""
    working_dir: str = ""
    """The working directory, if it is not the image's."""
    user: str = ""
    """The user, as `UID:GID`, if it is not the image's."""

    def for_docker(self, cdi_devices: Collection[str]) -> dict[str, Any]:
        """Return the body of the Docker API request that creates the container.

        `cdi_devices` lists the devices that Docker has discovered through CDI (the Container Device Interface). If it
        includes all of the container's GPUs, they are requested through CDI. Otherwise they are requested through the
        NVIDIA Container Toolkit's hook.
        """
        limits, requests = self.limits, list[dict[str, Any]]()
        uses_cdi = bool(self._cdi_names) and set(self._cdi_names) <= set(cdi_devices)
        if uses_cdi:
            requests = [{"Driver": "cdi", "DeviceIDs": self._cdi_names}]
        elif self._cdi_names:
            requests = [{"DeviceIDs": self.gpus, "Capabilities": [["gpu"]]}]
        host_config = {
            "Init": True,
            "CapDrop": ["ALL"],
            "CapAdd": _CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            "NetworkMode": self.network,
            "PortBindings": {f"{port}/tcp": [{"HostIp": LOOPBACK}] for port in self.ports},
            "Mounts": [
                {"Type": "bind", "Source": str(mount.source), "Target": mount.target, "ReadOnly": not mount.writable}
                for mount in self.mounts
            ],
            "DeviceRequests": requests,
            "CpuPeriod": _CPU_PERIOD,
            "CpuQuota": limits.cpu_quota,
            "Memory": limits.memory,
            "MemorySwap": limits.memory,
            "ShmSize": limits.memory,
            "PidsLimit": limits.pids,
            "OomScoreAdj": limits.oom_score,
            "LogConfig": {"Type": "json-file", "Config": {"max-size": str(_MAX_LOG_BYTES // 2), "max-file": "2"}},
        }
        return {
            "Image": self.image_id,
            "Entrypoint": self.entrypoint,
            "Cmd": self.args or None,
            "WorkingDir": self.working_dir,
            "User": self.user,
            "Env": [f"{name}={value}" for name, value in self._environment(uses_cdi=uses_cdi).items()],
            "Labels": self.labels,
            "ExposedPorts": {f"{port}/tcp": {} for port in self.ports},
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": host_config,
        }

    def for_podman(self) -> dict[str, Any]:
        """Return the body of the request to create the container through Podman's native API.

        Podman's Docker-compatible API is not used, as it accepts a GPU request and starts the container without GPUs.
        """
        limits = self.limits
        return {
            "name": self.name,
            "image": self.image_id,
            "entrypoint": self.entrypoint,
            "command": self.args or None,
            "work_dir": self.working_dir,
            "user": self.user,
            "env": self._environment(uses_cdi=bool(self._cdi_names)),
            "httpproxy": False,
            "labels": self.labels,
            "healthconfig": {"Test": ["NONE"]},
            "init": True,
            "cap_drop": ["ALL"],
            "cap_add": _CAPABILITIES,
            "no_new_privileges": True,
            "netns": {"nsmode": "bridge"},
            "Networks": {self.network: {}},
            "portmappings": [{"host_ip": LOOPBACK, "container_port": port} for port in self.ports],
            "mounts": [
                {
                    "type": "bind",
                    "source": str(mount.source),
                    "destination": mount.target,
                    "options": ["rbind", "rw" if mount.writable else "ro", *([mount.relabel] if mount.relabel else [])],
                }
                for mount in self.mounts
            ],
            "devices": [{"path": name} for name in self._cdi_names],
            "resource_limits": {
                "cpu": {"period": _CPU_PERIOD, "quota": limits.cpu_quota},
                "memory": {"limit": limits.memory, "swap": limits.memory},
                "pids": {"limit": limits.pids},
            },
            "shm_size": limits.memory,
            "oom_score_adj": limits.oom_score or None,
            "log_configuration": {"driver": "k8s-file", "path": str(self.podman_log), "size": _MAX_LOG_BYTES},
        }

    @property
    def _cdi_names(self) -> list[str]:
        return [] if self.gpus_are_fake else [f"nvidia.com/gpu={gpu}" for gpu in self.gpus]

    def _environment(self, *, uses_cdi: bool) -> dict[str, str]:
        """Return the container's environment, in which the agent always sets `NVIDIA_VISIBLE_DEVICES` itself.

        On a host whose default container runtime is NVIDIA's, that variable decides which GPUs a container gets. If an
        image or a function could set it, the container could take any GPU on the host.
        """
        return {
            **self.environment,
            "NVIDIA_VISIBLE_DEVICES": "void" if uses_cdi or not self.gpus else ",".join(self.gpus),
        }
