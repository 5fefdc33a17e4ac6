"""The `tiledsl` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from .. import __version__
from ..codegen.targets import TARGETS, UNTRIED_TARGETS
from ..errors import TileError
from .terminal import UsageError

STAGES = ("explain", "source", "ir", "scheduled_ir", "llvm", "ptx")

_EXAMPLES = """\
examples:
  tiledsl demo
  tiledsl show add.py:add f32:4096@512 f32:4096 f32:4096 --stage ptx
  tiledsl show --help

The exit code is 0 for success, 1 for a failure, and 2 for a mistake in the command.
"""
_ARGUMENTS = """\
Give the kernel's arguments in order, or as NAME=VALUE:
  f32:1024  bf16:64x4096    an array of that dtype and shape
  x.npy                     an array that NumPy saved
  f32:64x4096@8x512         an array cut into pieces, for a tile.Out; a size may be `all`
  0.5  64  None  8,8  f16   a number or a constant

examples:
"""
_SHOW = """\
  tiledsl show add.py:add f32:4096@512 f32:4096 f32:4096
  tiledsl show add.py:add f32:4096@512 f32:4096 f32:4096 --stage ir > add.ir
  tiledsl show add.py:add f32:4096@512 f32:4096 f32:4096 --gradient x,y
  tiledsl show add.ir f32:4096 f32:4096 f32:4096 --stage ptx --target sm_80
  tiledsl show tiledsl.kernels.normalization:softmax f16:64x1000@1x1024 f16:64x1000 --html a.html
"""
_COMPILE = """\
  tiledsl compile add.py:add f32:4096@512 f32:4096 f32:4096 -o add.ptx -o add.cubin
  tiledsl compile add.ir f32:4096 f32:4096 f32:4096 --target sm_80 -o add.cubin
"""
_RUN = """\
  tiledsl run add.py:add f32:4096@512 f32:4096 f32:4096
  TILEDSL_DEVICE=sim tiledsl run add.ir f32:4096 x.npy y.npy -o results.npz
"""
_OPT = """\
examples:
  tiledsl opt --list
  tiledsl opt --pass specialise --pass choose_warps add.ir
  tiledsl opt --pass pipeline_loads --option stages=2 loop.ir

TILEDSL_DUMP=folder makes any compile write its IR after each pass.
"""


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    # A shortened flag would stop working as soon as a release added one like it.
    style: dict[str, Any] = {
        "formatter_class": argparse.RawDescriptionHelpFormatter,
        "allow_abbrev": False,
    }
    root = argparse.ArgumentParser(
        "tiledsl",
        description="Inspect, compile and run tile kernels.",
        epilog=_EXAMPLES,
        **style,
    )
    root.add_argument("--version", action="version", version=f"tiledsl {__version__}")
    commands = root.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str, epilog: str = "") -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        parser = commands.add_parser(
            name, help=summary, description=description, epilog=epilog, **style
        )
        parser.set_defaults(module=module, command=name)
        return parser

    def on_kernel(name: str, summary: str, examples: str) -> argparse.ArgumentParser:
        parser = command(name, "stages", summary, _ARGUMENTS + examples)
        kinds = "FILE.py:NAME, MODULE:NAME, or a file of tile IR"
        parser.add_argument("kernel", metavar="KERNEL", help=kinds)
        parser.add_argument(
            "arguments", metavar="ARGUMENT", nargs="*", default=[], help="see below"
        )
        parser.add_argument("--grid", metavar="2x2", help="for a kernel with no tile.Out")
        parser.add_argument(
            "--option",
            metavar="NAME=VALUE",
            action="append",
            default=[],
            help="such as num_warps=8, stages=2 or precise=True",
        )
        if name != "run":
            default = "default: TILEDSL_TARGET, or sm_90a"
            parser.add_argument("--target", choices=[*TARGETS, *UNTRIED_TARGETS], help=default)
        return parser

    command("demo", "demo", "run a few kernels, and show what they compile to")
    check = command(
        "check",
        "check",
        "compare nine kernels on this machine's GPU with NumPy",
        "examples:\n  tiledsl check\n  tiledsl check --rows 100000",
    )
    check.add_argument("--rows", type=int, default=8, help="of 128 elements each (default: 8)")
    command("info", "machine", "list the devices, the driver and the tools that were found")
    cache = command(
        "cache",
        "machine",
        "show or clear the cache of compiled kernels",
        "examples:\n  tiledsl cache\n  tiledsl cache clear",
    )
    cache.add_argument("action", nargs="?", choices=["show", "clear"], default="show")

    show = on_kernel("show", "print a stage of a kernel; this needs no GPU", _SHOW)
    what = show.add_mutually_exclusive_group()
    what.add_argument("--stage", choices=STAGES, default="explain", help="default: explain")
    page = "write a page with the stages side by side, by default to a pipe or to NAME.html"
    what.add_argument("--html", metavar="FILE.html", nargs="?", const="", help=page)
    show.add_argument(
        "--gradient", metavar="X,W", help="show the derived gradient by those tensors"
    )
    build = on_kernel("compile", "compile a kernel to files; this needs no GPU", _COMPILE)
    suffixes = "a .ir, .ll, .ptx or .cubin file, or a .tiledsl one for tile.load_exported"
    build.add_argument("-o", "--output", metavar="FILE", action="append", default=[], help=suffixes)
    run = on_kernel("run", "launch a kernel on random data, and print what it writes", _RUN)
    run.add_argument("-o", "--output", metavar="FILE.npz", help="save the written arrays instead")
    run.add_argument("--seed", type=int, default=0, help="for the random data (default: 0)")

    opt = command("opt", "opt", "run scheduling passes on a file of IR, and print the result", _OPT)
    opt.add_argument("file", metavar="FILE", nargs="?", help="tile IR, or scheduled IR")
    opt.add_argument("--pass", dest="passes", metavar="NAME", action="append", default=[])
    opt.add_argument("--list", action="store_true", help="list the passes, in their order")
    opt.add_argument("--target", choices=[*TARGETS, *UNTRIED_TARGETS], help="default: the file's")
    opt.add_argument("--strategy", choices=["fast", "frugal", "piecewise"], default="fast")
    opt.add_argument("--option", metavar="NAME=VALUE", action="append", default=[])
    return root, dict(commands.choices)


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    root, commands = _parsers()
    if not words or words[0] not in commands:
        root.parse_args(words or ["--help"])  # Every way through this exits.
    # Only a command's own parser can take options between its other arguments.
    request = commands[words[0]].parse_intermixed_args(words[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        # IR in a file is UTF-8, whatever the locale. A terminal gets what it can show.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    module = importlib.import_module(f"{__name__}.{request.module}")
    try:
        status: int | None = getattr(module, f"{request.command}_command")(request)
        sys.stdout.flush()
        return status or 0
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (UsageError, TileError, OSError, MemoryError) as error:
        message = str(error) or "out of memory"
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}"
        print(f"tiledsl {request.command}: {message}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
