"""The names that scheduled IR had in the first release. Its text must still read and print back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ..core import Kernel

_KINDS = {
    "stage": "shared_store",
    "unstage": "shared_load",
    "roles": "warp_specialise",
    "open_mailbox": "open_cluster_reduction",
    "await_mailboxes": "await_cluster",
}
_ATTRIBUTES = {"depth": "k", "by_mail": "across_cluster", "rooms": "warp_buffers"}


def modernise(kernel: Kernel) -> None:
    for op in kernel.body.walk():
        op.kind = _KINDS.get(op.kind, op.kind)
        names = _ATTRIBUTES | ({} if op.kind in ("alloc", "ring") else {"offset": "scratch"})
        op.attributes = {names.get(name, name): value for name, value in op.attributes.items()}


@contextlib.contextmanager
def modern_names(kernel: Kernel) -> Iterator[None]:
    spellings = [(op, op.kind, op.attributes) for op in kernel.body.walk()]
    if kernel.attributes:  # Plain IR has none.
        modernise(kernel)
    yield
    for op, kind, attributes in spellings:
        op.kind, op.attributes = kind, attributes
