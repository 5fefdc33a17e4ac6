"""LLVM text to PTX or to the host's code, and PTX to a cubin."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import CompileError
from .targets import Target

TRIPLE = "nvptx64-nvidia-cuda"
_LLVM_LOCK = threading.Lock()


def _toolkits() -> list[Path]:
    """Folders that hold bin/ptxas and nvvm/libdevice: NVIDIA's wheels, then installed toolkits."""
    wheels = importlib.util.find_spec("nvidia")
    folders = [
        Path(root, name)
        for root in (wheels.submodule_search_locations or () if wheels else ())
        for name in ("cuda_nvcc", "cu13")
    ]
    folders += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ]
    if on_path := shutil.which("ptxas"):
        folders.append(Path(on_path).resolve().parents[1])
    return [*folders, Path("/usr/local/cuda")]


@functools.cache
def find_tool(pattern: str) -> Path | None:
    return next((path for folder in _toolkits() for path in folder.glob(pattern)), None)


def find_ptxas() -> Path | None:
    return find_tool("bin/ptxas.exe" if os.name == "nt" else "bin/ptxas")


def find_libdevice() -> Path | None:
    return find_tool("nvvm/libdevice/libdevice.10.bc")


def how_to_install() -> str:
    """Advice for a machine that lacks ptxas or libdevice."""
    if platform.system() == "Darwin":
        return "NVIDIA makes none for macOS, and TILEDSL_DEVICE=cpu needs none"
    return "pip install nvidia-cuda-nvcc-cu12"


def _identity(path: Path | None) -> object:
    """Stands for a tool that is too large to hash. Container images keep only whole seconds."""
    if path is None:
        return None
    with contextlib.suppress(OSError):
        status = path.stat()
        return str(path.resolve()), status.st_size, int(status.st_mtime)
    return None


@functools.cache
def ptx_makers() -> object:
    """Changes whenever LLVM or libdevice does, and loads neither."""
    package = importlib.util.find_spec("llvmlite")
    roots = package.submodule_search_locations or () if package else ()
    libraries = sorted(path for root in roots for path in Path(root).glob("binding/*llvmlite.*"))
    return [_identity(path) for path in (*libraries, find_libdevice())]


def cubin_maker() -> object:
    return _identity(find_ptxas())


@functools.cache
def _libdevice() -> bytes:
    path = find_libdevice()
    if path is None:
        raise CompileError(f"this kernel's math needs NVIDIA's libdevice: {how_to_install()}")
    return path.read_bytes()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def to_ptx(text: str, target: Target) -> str:
    with _LLVM_LOCK:
        llvm = _llvm()
        machine = llvm.Target.from_triple(TRIPLE).create_target_machine(
            cpu=target.name, features=f"+ptx{target.ptx_version_for(text)}", opt=3
        )
        context = llvm.create_context()
        module = llvm.parse_assembly(text, context)
        module.data_layout = str(machine.target_data)
        module.verify()
        if "@__nv_" in text:
            _link_libdevice(llvm, module, context)
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return _tidy(machine.emit_assembly(module))


def to_host_sections(text: str) -> dict[str, bytes]:
    """The sections of an object file for any processor of this machine's family."""
    with _LLVM_LOCK:
        llvm = _llvm()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(opt=1, reloc="pic", codemodel="small")
        module = llvm.parse_assembly(text, llvm.create_context())
        module.verify()
        file = llvm.ObjectFileRef.from_data(machine.emit_object(module))
        return {s.name().decode(): s.data() for s in file.sections() if s.name() and s.size()}


def _link_libdevice(llvm: Any, module: Any, context: Any) -> None:
    library = llvm.parse_bitcode(_libdevice(), context)
    library.triple, library.data_layout = TRIPLE, module.data_layout
    for function in library.functions:
        if not function.is_declaration:
            function.linkage = llvm.Linkage.linkonce_odr  # Only what is called gets linked.
    module.link_in(library)
    for function in module.functions:
        if function.linkage is llvm.Linkage.linkonce_odr:
            function.linkage = llvm.Linkage.internal


def _tidy(ptx: str) -> str:
    """Drop comments, and with them blank lines. A `.file` line may have slashes in its string."""
    lines = (
        line.partition("//")[0].rstrip() if "//" in line and ".file" not in line else line
        for line in ptx.splitlines()
    )
    return "".join(f"{line}\n" for line in lines if line.strip())


class Assembly(NamedTuple):
    cubin: bytes
    report: str
    """What `ptxas -v` said."""

    def figure(self, pattern: str) -> int:
        return sum(map(int, re.findall(pattern, self.report)))

    @property
    def registers(self) -> int:
        return self.figure(r"Used (\d+) registers")

    @property
    def spilled_bytes(self) -> int:
        return self.figure(r"(\d+) bytes spill stores")

    @property
    def serialises_wgmma(self) -> bool:
        return bool(re.search(r"\(C75\d\d\)", self.report))


def assemble(ptx: str, target: Target) -> Assembly:
    ptxas = find_ptxas()
    if ptxas is None:
        raise CompileError(f"ptxas was not found: {how_to_install()}")
    with tempfile.TemporaryDirectory(prefix="tiledsl-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx, encoding="utf-8")
        command = [str(ptxas), "-v", f"-arch={target.name}", str(source), "-o", str(cubin)]
        if ".loc" in ptx:
            command.append("-lineinfo")
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise CompileError(f"ptxas rejected the generated code:\n{done.stderr}")
        return Assembly(cubin.read_bytes(), done.stdout + done.stderr)
