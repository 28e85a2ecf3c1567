"""Lets a command run by root act as the service, with the service's user and groups.

The service cannot modify root-owned files in the data directory.
"""

import grp
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

SERVICE_GROUPS = ("video", "render")  # SupplementaryGroups in phacobox.service, for GPUs and V4L2.


def switch_to_owner(data_directory: Path) -> None:
    """If root, become the owner of `data_directory` for the rest of this process."""
    if owner := _find_owner(data_directory):
        os.setgroups(_list_service_groups())
        os.setgid(owner.st_gid)
        os.setuid(owner.st_uid)


@contextmanager
def run_as_owner(data_directory: Path) -> Iterator[None]:
    """If root, act as the owner of `data_directory` within the block."""
    if not (owner := _find_owner(data_directory)):
        yield
        return
    group, groups = os.getegid(), os.getgroups()
    os.setgroups(_list_service_groups())
    os.setegid(owner.st_gid)
    os.seteuid(owner.st_uid)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setegid(group)
        os.setgroups(groups)


def _find_owner(data_directory: Path) -> os.stat_result | None:
    if os.geteuid() != 0 or not data_directory.is_dir():
        return None
    stat = data_directory.stat()
    return stat if stat.st_uid != 0 else None


def _list_service_groups() -> list[int]:
    return [group.gr_gid for group in grp.getgrall() if group.gr_name in SERVICE_GROUPS]
