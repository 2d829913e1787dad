"""Tests of GPU names, instance types and device selection."""

import pytest

from fnplane_agent.gpus import GpuDevice, GpuInventory, fake_devices, short_gpu_name


@pytest.mark.parametrize(
    ("product", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("Tesla T4", "T4"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTXPRO6000"),
    ],
)
def test_a_gpu_has_the_name_that_nvcf_gives_it(product, name):
    assert short_gpu_name(product) == name


def test_instance_types_are_powers_of_two_and_the_whole_machine():
    _, gpu = GpuInventory([GpuDevice(f"GPU-{n}", "H100", 80, "580.1") for n in range(6)]).offer()
    assert [(kind.name, kind.gpu_memory) for kind in gpu.instance_types] == [
        (f"NCP.GPU.H100_{count}x", f"{80 * count}Gi") for count in (1, 2, 4, 6)
    ]


def test_devices_are_picked_by_name_from_those_that_are_free():
    inventory = GpuInventory(fake_devices({"H100": 3, "L40S": 1}))
    assert inventory.pick_free("H100", 2, {"1"}) == ["0", "2"]
    assert inventory.pick_free("L40S", 1, set()) == ["3"]
    assert inventory.pick_free("H100", 3, {"1"}) is None
    assert inventory.pick_free("CPU", 1, set()) == []
