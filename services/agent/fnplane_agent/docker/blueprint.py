"""The specification of an instance's container, and its translation into Docker's and Podman's APIs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fnplane_agent.instance import StartFailed
from fnplane_core.cluster_options import Volume
from fnplane_core.workloads import Launch

LOOPBACK = "127.0.0.1"

_CAPABILITIES = ["NET_BIND_SERVICE"]
_LOG_BYTES = 10_000_000
_USABLE_MEMORY = 0.9  # The rest is reserved for the agent, the container engine and the system.
_CPU_TYPE_FRACTION = 0.25
_MACHINE_PIDS, _LEAST_PIDS = 65_536, 2048
_CPU_PERIOD = 100_000


@dataclass(frozen=True)
class Share:
    """The maximum CPU, memory (in bytes) and number of processes that one container may use."""

    cores: float
    memory: int
    pids: int
    oom_score: int
    """The container's `oom_score_adj`. CPU instances can overcommit the host, so the kernel kills them first."""

    @classmethod
    def of(cls, cores: int, memory: int, *, gpus: int, out_of: int) -> Self:
        """Return limits in proportion to the instance's share of the GPUs. A CPU instance gets a quarter."""
        fraction = gpus / out_of if gpus else _CPU_TYPE_FRACTION
        return cls(
            cores=max(1, cores * fraction),
            memory=int(memory * _USABLE_MEMORY * fraction) >> 20 << 20,
            pids=max(_LEAST_PIDS, int(_MACHINE_PIDS * fraction)),
            oom_score=0 if gpus else 500,
        )

    @property
    def cpu_quota(self) -> int:
        return int(self.cores * _CPU_PERIOD)


@dataclass(frozen=True)
class Bind:
    """A host directory that is mounted in a container."""

    source: Path
    target: str
    writable: bool
    private: bool = False
    """Whether only this container mounts the directory, so that SELinux may relabel it for this container."""


def volume_binds(declared: list[Volume], launch: Launch) -> list[Bind]:
    """Return the bind mounts for the named volumes that a launch asks for. Raises `StartFailed`.

    The scheduler has already checked that the account may mount them, but the host decides about its own disks.
    """
    allowed = {volume.name: volume for volume in declared if volume.offer.is_open_to(launch.account)}
    binds = []
    for mount in launch.volumes:
        volume = allowed.get(mount.name)
        if not (volume and volume.host_path):
            raise StartFailed(f"The cluster has no volume {mount.name} that this account may mount.")
        binds.append(Bind(Path(volume.host_path), mount.mount_path, volume.writable))
    return binds


@dataclass(frozen=True)
class Blueprint:
    """An engine-neutral description of the container to create for an instance."""

    name: str
    labels: Mapping[str, str]
    image_id: str
    args: list[str]
    environment: Mapping[str, str]
    network: str
    ports: Collection[int]
    binds: list[Bind]
    share: Share
    gpus: list[str]
    gpus_are_fake: bool
    podman_log: Path

    def for_docker(self, cdi_devices: Collection[str]) -> dict[str, Any]:
        """Return the body of Docker's request to create the container.

        GPUs are requested through CDI if all of them are in `cdi_devices`, which Docker has discovered. Otherwise they
        are requested through the NVIDIA Container Toolkit's hook.
        """
        share, requests = self.share, list[dict[str, Any]]()
        by_cdi = bool(self._cdi_names) and set(self._cdi_names) <= set(cdi_devices)
        if by_cdi:
            requests = [{"Driver": "cdi", "DeviceIDs": self._cdi_names}]
        elif self._cdi_names:
            requests = [{"DeviceIDs": self.gpus, "Capabilities": [["gpu"]]}]
        host = {
            "Init": True,
            "CapDrop": ["ALL"],
            "CapAdd": _CAPABILITIES,
            "SecurityOpt": ["no-new-privileges"],
            "NetworkMode": self.network,
            "PortBindings": {f"{port}/tcp": [{"HostIp": LOOPBACK}] for port in self.ports},
            "Mounts": [
                {"Type": "bind", "Source": str(bind.source), "Target": bind.target, "ReadOnly": not bind.writable}
                for bind in self.binds
            ],
            "DeviceRequests": requests,
            "CpuPeriod": _CPU_PERIOD,
            "CpuQuota": share.cpu_quota,
            "Memory": share.memory,
            "MemorySwap": share.memory,
            "ShmSize": share.memory,
            "PidsLimit": share.pids,
            "OomScoreAdj": share.oom_score,
            "LogConfig": {"Type": "json-file", "Config": {"max-size": str(_LOG_BYTES // 2), "max-file": "2"}},
        }
        return {
            "Image": self.image_id,
            "Cmd": self.args or None,
            "Env": [f"{name}={value}" for name, value in self._variables(by_cdi=by_cdi).items()],
            "Labels": self.labels,
            "ExposedPorts": {f"{port}/tcp": {} for port in self.ports},
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": host,
        }

    def for_podman(self) -> dict[str, Any]:
        """Return the body of the request to create the container through Podman's native API.

        Podman's Docker-compatible API is not used, as it accepts a GPU request and starts the container without GPUs.
        """
        share = self.share
        return {
            "name": self.name,
            "image": self.image_id,
            "command": self.args or None,
            "env": self._variables(by_cdi=bool(self._cdi_names)),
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
                    "source": str(bind.source),
                    "destination": bind.target,
                    "options": ["rbind", "rw" if bind.writable else "ro", *(["Z"] if bind.private else [])],
                }
                for bind in self.binds
            ],
            "devices": [{"path": name} for name in self._cdi_names],
            "resource_limits": {
                "cpu": {"period": _CPU_PERIOD, "quota": share.cpu_quota},
                "memory": {"limit": share.memory, "swap": share.memory},
                "pids": {"limit": share.pids},
            },
            "shm_size": share.memory,
            "oom_score_adj": share.oom_score or None,
            "log_configuration": {"driver": "k8s-file", "path": str(self.podman_log), "size": _LOG_BYTES},
        }

    @property
    def _cdi_names(self) -> list[str]:
        return [] if self.gpus_are_fake else [f"nvidia.com/gpu={gpu}" for gpu in self.gpus]

    def _variables(self, *, by_cdi: bool) -> dict[str, str]:
        """Return the container's environment, with `NVIDIA_VISIBLE_DEVICES` always overridden.

        Where NVIDIA's runtime is the default, an image or a function could otherwise set it to get any GPU.
        """
        return {
            **self.environment,
            "NVIDIA_VISIBLE_DEVICES": "void" if by_cdi or not self.gpus else ",".join(self.gpus),
        }
