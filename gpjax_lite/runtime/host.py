"""The cores and the memory that this process may use, within any container or batch job."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

GROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_memory() -> int:
    """In bytes."""
    limits = (*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().total, *(int(v[0]) for v in limits)])


def core_count() -> int:
    process = psutil.Process()
    cores = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    quotas = (math.ceil(int(time) / int(period)) for time, period in _settings("", "cpu.max"))
    return min([cores or 1, *quotas])


def _settings(controller: str, name: str) -> Iterator[list[str]]:
    """The limits that Linux's control groups set on this process, at every level.

    `controller` is empty for version 2 of the groups, which has one tree for all controllers.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            for file in (GROUPS / controller / level / name for level in (own, *own.parents)):
                if os.access(file, os.R_OK) and (words := file.read_text().split())[0] != "max":
                    yield words
