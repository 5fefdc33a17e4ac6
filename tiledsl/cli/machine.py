"""`tiledsl info` and `tiledsl cache`."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

from .. import __version__
from ..codegen import toolchain
from ..runtime import driver, settings
from ..runtime.compile import disk_cache
from .terminal import print_table


def info_command(_: argparse.Namespace) -> None:
    rows: dict[str, object] = {
        "tiledsl": f"{__version__}, in {Path(__file__).parents[1]}",
        "Python": f"{platform.python_version()}, on {platform.system()} {platform.machine()}",
        **{
            name: _version(name)
            for name in ("numpy", "llvmlite", "cuda-python", "cuda-bindings", "torch")
        },
        "ptxas": _ptxas(),
        "libdevice": toolchain.find_libdevice() or _missing(),
    }
    if reason := driver.why_no_gpu():
        rows["GPU"] = f"none: {reason}"
    else:
        rows["Driver"] = driver.version_text()
        for ordinal in range(driver.call("cuDeviceGetCount")):
            gpu = driver.context(ordinal)
            capability = ".".join(map(str, gpu.capability))
            rows[f"cuda:{ordinal}"] = f"{gpu.name}, capability {capability}, {gpu.processors} SMs"
    is_set = bool(os.environ.get("TILEDSL_DEVICE"))
    rows["Device"] = settings.device_name() if is_set or not reason else "cpu"
    rows["Cache"] = disk_cache.folder() or "off"
    variables = [
        f"{name}={text}" for name, text in os.environ.items() if name.startswith("TILEDSL_")
    ]
    print_table(rows | {"Settings": " ".join(sorted(variables)) or "none"})


def _missing() -> str:
    return f"not found; {toolchain.how_to_install()}"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _ptxas() -> str:
    if (path := toolchain.find_ptxas()) is None:
        return _missing()
    try:
        done = subprocess.run([path, "--version"], capture_output=True, text=True, check=False)
    except OSError as error:
        return f"{path}, which does not run: {error.strerror}"
    version = re.search(r"V(\d[\d.]*)", done.stdout)
    return f"{version[1] if version else 'of an unknown version'}, at {path}"


def cache_command(request: argparse.Namespace) -> None:
    if (folder := disk_cache.folder()) is None:
        print("The cache is off.")
        return
    entries, size = disk_cache.usage()
    if request.action == "clear":
        disk_cache.clear()
        print(f"Removed {entries} entries, {size / 2**20:.1f} MiB, from {folder}")
    else:
        sizes = f"{size / 2**20:.1f} of {disk_cache.limit() / 2**20:.0f} MiB"
        print_table({"Folder": folder, "Entries": entries, "Size": sizes})
