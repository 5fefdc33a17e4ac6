"""The buffer in which a launch on a real or simulated GPU leaves its prints."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable

import numpy as np

from ...codegen.launch_info import LaunchInfo
from .mirrors import Memory


def new_log(allocate: Callable[[int, str], Memory], info: LaunchInfo) -> Memory:
    log = allocate(8 + _log_size(info), "the print log")
    log.write(0, np.zeros(1, np.int64))
    return log


def _log_size(info: LaunchInfo) -> int:
    """The last record may start just inside the log."""
    return info.log_bytes + max(each.size for each in info.prints)


def show_log(log: Memory, info: LaunchInfo) -> None:
    claimed = np.zeros(1, np.int64)
    log.read(0, claimed)
    records = np.empty(min(int(claimed[0]), _log_size(info)), np.uint8)
    log.read(8, records)
    start = 0
    while start < min(len(records), info.log_bytes):
        record = info.prints[struct.unpack_from("<q", records.data, start)[0]]
        print(record.show(records.data, start), end="")
        start += record.size
    if start < claimed[0]:
        limit = info.log_bytes >> 20
        print(
            f"tiledsl: a launch can print {limit} MB of values; the rest is lost", file=sys.stderr
        )
