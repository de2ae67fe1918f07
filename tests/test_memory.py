import subprocess
import sys

import psutil
import pytest

import jaxcca as jc
from jaxcca.core import memory

MIB = 2**20
UNLIMITED = 9223372036854771712
V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
# /proc/self/cgroup; the root and kind of the mount; the files in it.
SYSTEMS = {
    "container, v2": ("0::/", "/", V2, {"memory.max": 64 * MIB}),
    "container, v1": (
        "5:cpu,cpuacct:/docker/a1\n4:memory:/docker/a1",
        "/docker/a1",
        V1,
        {"memory.limit_in_bytes": 64 * MIB},
    ),
    "Slurm, v2": (
        "0::/slurm/job_7/step_0/task_0",
        "/",
        V2,
        {
            "slurm/memory.max": 512 * MIB,
            "slurm/job_7/memory.max": 64 * MIB,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_8/memory.max": MIB,
        },
    ),
    "Slurm, v1 beside an empty v2": (
        "4:memory:/slurm/job_7/step_0\n0::/",
        "/",
        V1,
        {
            "memory.limit_in_bytes": UNLIMITED,
            "slurm/job_7/memory.limit_in_bytes": 64 * MIB,
            "slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED,
        },
    ),
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    def pretend(groups, root, kind, files):
        (tmp_path / "cgroup").write_text(groups + "\n")
        (tmp_path / "mountinfo").write_text(
            "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
            f"40 36 0:36 {root} {tmp_path / 'tree'} rw shared:9 - {kind}\n"
        )
        for name, value in files.items():
            (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "tree" / name).write_text(f"{value}\n")
        memory._standing_limit.cache_clear()

    monkeypatch.setattr(memory, "_PROC", tmp_path)
    memory._standing_limit.cache_clear()
    yield pretend
    memory._standing_limit.cache_clear()


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_limit_of_a_container_or_job_applies(system, name):
    system(*SYSTEMS[name])
    with pytest.raises(jc.InputError, match="MiB of memory, and this container or job has 64 MiB"):
        jc.planted([0.5], n=1000, m=1000)


def test_without_a_limit_the_machine_counts(system):
    machine = (psutil.virtual_memory().total, "this machine")
    assert memory.memory_limit() == machine
    system("4:memory:/", "/", V1, {"memory.limit_in_bytes": UNLIMITED})
    assert memory.memory_limit() == machine


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_what_is_left_of_the_address_space_applies():
    script = """
import psutil, resource
from jaxcca.core.memory import memory_limit
allowed = psutil.Process().memory_info().vms + 2**26
resource.setrlimit(resource.RLIMIT_AS, (allowed, allowed))
print(memory_limit().size)
"""
    left = int(subprocess.check_output([sys.executable, "-c", script]))
    assert left == pytest.approx(2**26, rel=0.1)


def test_sizes_have_fitting_units():
    sizes = 0, 900, 1536, 1023 * 1024, 2.5 * MIB, 99.99 * MIB, 2**30, 2**45
    assert "; ".join(map(memory.in_units, sizes)) == (
        "0 bytes; 900 bytes; 1.5 KiB; 1,023 KiB; 2.5 MiB; 100 MiB; 1 GiB; 32,768 GiB"
    )
