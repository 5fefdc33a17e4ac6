"""`tiledsl show`, `compile` and `run`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..codegen.targets import Options
from ..codegen.toolchain import find_ptxas
from ..deployment.export import export
from ..frontend.parameters import Role
from ..gradients import vjp
from ..inspection import explorer_page
from ..runtime.arrays import Partitioned, Ragged
from ..runtime.compile.compiled import Compiled
from ..runtime.kernel import Kernel
from ..runtime.launch.spreading import arrays_in
from .ir_files import IrFile
from .python_files import find_kernel
from .terminal import UsageError, print_code
from .values import read_arguments, read_options, read_sizes

_LANGUAGES = {"explain": "report", "source": "python", "scheduled_ir": "ir"}
_SUFFIXES = {".ir": "ir", ".ll": "llvm", ".ptx": "ptx", ".cubin": "cubin", ".tiledsl": ""}


@contextlib.contextmanager
def _opened(request: argparse.Namespace) -> Iterator[Kernel | IrFile]:
    grid = None if request.grid is None else read_sizes(request.grid)
    options = read_options(request.option)
    place, colon, name = request.kernel.rpartition(":")
    if colon and name.isidentifier():
        kernel = find_kernel(place, name)
    elif request.kernel.lower().endswith(".py"):
        kernel = find_kernel(request.kernel, None)
    elif Path(request.kernel).exists():
        file = IrFile(request.kernel, Options(**options), grid or ())
        with file.blamed():
            yield file
        return
    else:
        raise UsageError(f"there is no file {request.kernel}; a module goes as MODULE:NAME")
    yield (kernel if grid is None else kernel[grid]).options(**options)


def _bound(kernel: Kernel, args: list[Any], kwargs: dict[str, Any]) -> Any:
    definition = kernel._definition
    try:
        bound = definition.signature.bind(*args, **kwargs)
    except TypeError as error:
        listed = ", ".join(definition.signature.parameters)
        raise UsageError(f"{error}; `{kernel.name}` takes {listed}") from None
    for parameter in definition.parameters:
        value = bound.arguments.get(parameter.name)
        if (
            parameter.role is Role.OUT
            and value is not None
            and not isinstance(value, Partitioned | Ragged)
        ):
            raise UsageError(f"`{parameter.name}` is a tile.Out, so give its pieces: f32:4096@512")
    return bound


def _compiled(kernel: Kernel | IrFile, request: argparse.Namespace) -> Compiled:
    args, kwargs = read_arguments(request.arguments)
    if isinstance(kernel, IrFile):
        return kernel.compile(args, kwargs, request.target)
    bound = _bound(kernel, args, kwargs)  # In order, since a parameter may be called `target`.
    return kernel.compile(*bound.args, **bound.kwargs, target=request.target)


def show_command(request: argparse.Namespace) -> None:
    if request.html and not request.html.endswith((".html", ".htm")):
        raise UsageError(f"--html takes the name of a .html file, not `{request.html}`")
    stage = request.stage
    with _opened(request) as kernel:
        if request.gradient is not None:
            _show_gradient(kernel, request)
            return
        if isinstance(kernel, IrFile) and stage in ("source", "ir"):
            print_code(kernel.text if stage == "source" else str(kernel.kernel), "ir")
            return
        compiled = _compiled(kernel, request)
        if request.html is None:
            text = compiled.explain() if stage == "explain" else getattr(compiled, stage)
            print_code(text, _LANGUAGES.get(stage, stage))
        elif request.html or sys.stdout.isatty():
            _write(
                request.html or f"{compiled._launch_info.entry}.html",
                explorer_page(compiled._compilation),
            )
        else:
            sys.stdout.write(explorer_page(compiled._compilation))


def _show_gradient(kernel: Kernel | IrFile, request: argparse.Namespace) -> None:
    if isinstance(kernel, IrFile) or request.html is not None:
        raise UsageError("--gradient takes a kernel in Python, and prints a --stage")
    bound, stage = _bound(kernel, *read_arguments(request.arguments)), request.stage
    gradient = vjp(kernel, [name.strip() for name in request.gradient.split(",")])
    compiled = gradient.compile(*bound.args, **bound.kwargs, target=request.target)
    texts = [compiled.explain()] if stage == "explain" else (getattr(k, stage) for k in compiled)
    print_code("\n".join(dict.fromkeys(texts)), _LANGUAGES.get(stage, stage))


def compile_command(request: argparse.Namespace) -> None:
    for path in request.output:
        if Path(path).suffix not in _SUFFIXES:
            raise UsageError(f"{path} must end in one of {', '.join(_SUFFIXES)}")
        if Path(path).resolve() == Path(request.kernel).resolve():
            raise UsageError(f"{path} is the input; choose another name")
    with _opened(request) as kernel:
        compiled = _compiled(kernel, request)
        if not request.output:
            kind, code = ("a cubin", compiled.cubin) if find_ptxas() else ("PTX", compiled.ptx)
            result = f"{kind} of {len(code):,} bytes"
            print(f"{compiled.name} compiles for {compiled.target}, to {result}")
        for path in request.output:
            if stage := _SUFFIXES[Path(path).suffix]:
                _write(path, getattr(compiled, stage))
            else:
                export(path, compiled)
                print(f"wrote {path}")


def _write(path: str, content: str | bytes) -> None:
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    print(f"wrote {path}")


def run_command(request: argparse.Namespace) -> None:
    if request.output and not request.output.endswith(".npz"):
        raise UsageError(f"{request.output} must end in .npz")
    with _opened(request) as kernel:
        args, kwargs = read_arguments(request.arguments, request.seed)
        written = _launch(kernel, args, kwargs)
    # NumPy's files have no names for bf16 and fp8, and f32 holds them exactly.
    plain = {n: a if a.dtype.isbuiltin == 1 else a.astype(np.float32) for n, a in written.items()}
    if request.output:
        with zipfile.ZipFile(request.output, "w") as archive:  # `savez` reserves some names.
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
        print(f"wrote {request.output}")
        return
    for name, array in plain.items():
        print(f"{name} = {np.array2string(array, prefix=f'{name} = ', max_line_width=100)}")


def _launch(kernel: Kernel | IrFile, args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if isinstance(kernel, IrFile):
        return kernel.launch(args, kwargs)
    _bound(kernel, args, kwargs)
    kernel(*args, **kwargs)
    arrays = arrays_in(kernel._definition.parameters, kernel._definition.bind(args, kwargs))
    return {p.name: array for p, array in arrays if p.is_written and isinstance(array, np.ndarray)}
