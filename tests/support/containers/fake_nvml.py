"""A fake of NVIDIA's `pynvml` module that reports one L4 GPU.

A test puts this file on an agent's Python path as `pynvml`, and the agent then believes that it has a real GPU.
"""

from types import SimpleNamespace

NVMLError = NVMLError_NotSupported = LookupError

_RETURN_VALUES = {
    "nvmlDeviceGetCount": 1,
    "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=24 << 30),
    "nvmlDeviceGetName": "NVIDIA L4",
    "nvmlDeviceGetUUID": "GPU-0",
    "nvmlSystemGetDriverVersion": "580.1",
}


def __getattr__(name):
    if not name.startswith("nvml"):
        raise AttributeError(name)
    return lambda *_: _RETURN_VALUES.get(name)
