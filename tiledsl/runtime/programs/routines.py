"""LLVM for the host: a routine for each instruction of a program, and the entry that runs them.

An instruction is the address of its routine, and six places in the frame: that of its result, and
those of its operands `a` to `e`. Each routine ends by jumping to the next one's. None names a
symbol or has a table, so their machine code runs at any address, with no linker.
"""

from __future__ import annotations

INSTRUCTION = "<Q6i"
WIDE_ARGUMENTS = 12
HEADER = (
    *("frame", "frame_bytes", "steps", "cleanup", "declined"),
    *("PyMem_Malloc", "PyMem_Free", "memmove", "Py_IncRef", "PyErr_Clear", "PyErr_NoMemory"),
)
"""The words of the `bytes` that comes first in the entry's `self`, which is a tuple."""
FIRST_ITEM = tuple.__basicsize__
_FIRST_BYTE = bytes.__basicsize__ - 1


def _checked(name: str) -> str:
    return f"""
        %both = call {{i64, i1}} @llvm.s{name}.with.overflow.i64(i64 %a, i64 %b)
        %result = extractvalue {{i64, i1}} %both, 0
        %overflows = extractvalue {{i64, i1}} %both, 1
        br i1 %overflows, label %decline, label %done"""


_DIVIDE = """
        %is_positive = icmp sgt i64 %b, 0
        br i1 %is_positive, label %divide, label %decline
    divide:
        %quotient = sdiv i64 %a, %b
        %remainder = srem i64 %a, %b
        %borrow = ashr i64 %remainder, 63
        %lent = and i64 %borrow, %b
"""
_WIDE = "".join(
    f"%word{n}.at = getelementptr i64, ptr %b.pointer, i64 {n}\n"
    f"%word{n} = load i64, ptr %word{n}.at\n"
    for n in range(WIDE_ARGUMENTS)
)

BODIES = {
    **{name: _checked(name) for name in ("add", "sub", "mul")},
    "floordiv": f"{_DIVIDE} %result = add i64 %quotient, %borrow",
    "mod": f"{_DIVIDE} %result = add i64 %remainder, %lent",
    "and": "%result = and i64 %a, %b",
    "shr": "%result = ashr i64 %a, %b",
    "shl": """
        %result = shl i64 %a, %b
        %fits = icmp ult i64 %b, 63
        br i1 %fits, label %done, label %decline""",
    "maximum": "%result = call i64 @llvm.smax.i64(i64 %a, i64 %b)",
    "eq": """
        %is_equal = icmp eq i64 %a, %b
        %result = zext i1 %is_equal to i64""",
    "bit_length": """
        %zeros = call i64 @llvm.ctlz.i64(i64 %a, i1 false)
        %result = sub i64 64, %zeros""",
    # With a power of two, which is the usual case, it is the lowest bit that either has.
    "gcd": """
        %less = sub i64 %b, 1
        %spread = xor i64 %b, %less
        %is_power = icmp ugt i64 %spread, %less
        %either = or i64 %a, %b
        %negated = sub i64 0, %either
        %lowest = and i64 %either, %negated
        %first = call i64 @llvm.abs.i64(i64 %a, i1 false)
        %second = call i64 @llvm.abs.i64(i64 %b, i1 false)
        br i1 %is_power, label %found, label %euclid
    euclid:
        %x = phi i64 [%first, %start], [%y, %reduce]
        %y = phi i64 [%second, %start], [%rest, %reduce]
        %is_last = icmp eq i64 %y, 0
        br i1 %is_last, label %found, label %reduce
    reduce:
        %rest = urem i64 %x, %y
        br label %euclid
    found:
        %result = phi i64 [%lowest, %start], [%x, %euclid]
        %overflows = icmp slt i64 %result, 0
        br i1 %overflows, label %decline, label %done""",
    "guard": """
        %above = sub i64 %a, %b
        %result = add i64 0, 0
        %holds = icmp ule i64 %above, %c
        br i1 %holds, label %done, label %decline""",
    "load": """
        %source = getelementptr i8, ptr %a.pointer, i64 %b
        %result = load i64, ptr %source""",
    "address": "%result = ptrtoint ptr %a.at to i64",
    "call": """
        %is_skipped = icmp eq i64 %a, 0
        br i1 %is_skipped, label %called, label %call
    call:
        %given = call i64 %a.pointer(i64 %b, i64 %c, i64 %d, i64 %e)
        br label %called
    called:
        %result = phi i64 [0, %start], [%given, %call]""",
    "call_wide": _WIDE
    + f"%result = call i64 %a.pointer({', '.join(f'i64 %word{n}' for n in range(WIDE_ARGUMENTS))})",
    # It gives a new reference, or else it has raised an exception. It may be variadic.
    "call_python": """
        %result = call i64 (i64, ...) %a.pointer(i64 %b, i64 %c, i64 %d, i64 %e)
        %has_raised = icmp eq i64 %result, 0
        br i1 %has_raised, label %raise, label %done
    raise:
        ret i64 0""",
    "f64_bits": """
        %number = call double %a.pointer(i64 %b)
        %result = bitcast double %number to i64""",
    "f32_bits": """
        %number = call double %a.pointer(i64 %b)
        %single = fptrunc double %number to float
        %bits = bitcast float %single to i32
        %result = zext i32 %bits to i64""",
    "skip_unless": """
        %result = add i64 0, 0
        %is_skipped = icmp eq i64 %a, 0
        br i1 %is_skipped, label %skip, label %done
    skip:
        %later = getelementptr [32 x i8], ptr %next, i64 %b
        %later.routine = load ptr, ptr %later
        %skipped = musttail call i64 %later.routine(ptr %frame, ptr %later)
        ret i64 %skipped""",
    "return": """
        %result = add i64 0, 0
        ret i64 %a""",
}
"""A routine returns an object; or 1 if the program declines, or 0 if it has raised."""


def _routine(name: str, body: str) -> str:
    lines = ["%next = getelementptr i8, ptr %at, i64 32"]
    for number, operand in enumerate(["to", *"abcde"]):
        if operand == "to" or any(f"%{operand}{end}" in body + "\n" for end in ",.)\n"):
            lines += [
                f"%{operand}.field = getelementptr i8, ptr %at, i64 {8 + 4 * number}",
                f"%{operand}.place = load i32, ptr %{operand}.field",
                f"%{operand}.at = getelementptr i64, ptr %frame, i32 %{operand}.place",
                f"%{operand} = load i64, ptr %{operand}.at",
                f"%{operand}.pointer = inttoptr i64 %{operand} to ptr",
            ]
    has_ended = body.splitlines()[-1].split()[0] in ("br", "ret")
    opening = "\n".join(lines)
    return f"""
define i64 @{name}(ptr %frame, ptr %at) nounwind section ".text.{name}" {{
    start:
        {opening}
        {body}
        {"" if has_ended else "br label %done"}
    done:
        store i64 %result, ptr %to.at
        %routine = load ptr, ptr %next
        %outcome = musttail call i64 %routine(ptr %frame, ptr %next)
        ret i64 %outcome
    decline:
        ret i64 1
}}"""


def _entry() -> str:
    """A function of the kind METH_FASTCALL. Each call has a frame of its own."""
    fields = "\n".join(
        f"%{name}.at = getelementptr i8, ptr %header, i64 {_FIRST_BYTE + 8 * place}\n"
        f"%{name} = load ptr, ptr %{name}.at"
        for place, name in enumerate(HEADER)
    )
    return f"""
define ptr @entry(ptr %self, ptr %arguments, i64 %count) nounwind section ".text.entry" {{
    start:
        %header.at = getelementptr i8, ptr %self, i64 {FIRST_ITEM}
        %header = load ptr, ptr %header.at
        {fields}
        %padded = getelementptr i8, ptr %frame_bytes, i64 64
        %memory = call ptr %PyMem_Malloc(ptr %padded)
        %has_failed = icmp eq ptr %memory, null
        br i1 %has_failed, label %fail, label %run
    fail:
        %nothing = call ptr %PyErr_NoMemory()
        ret ptr %nothing
    run:
        %past = getelementptr i8, ptr %memory, i64 63
        %own = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
        call ptr %memmove(ptr %own, ptr %frame, ptr %frame_bytes)
        store ptr %arguments, ptr %own
        %count.at = getelementptr i64, ptr %own, i64 1
        store i64 %count, ptr %count.at
        %first = load ptr, ptr %steps
        %outcome = call i64 %first(ptr %own, ptr %steps)
        %given = inttoptr i64 %outcome to ptr
        %declines = icmp eq i64 %outcome, 1
        br i1 %declines, label %decline, label %finish
    decline:
        call void %PyErr_Clear()
        br label %finish
    finish:
        %result = phi ptr [%given, %run], [%declined, %decline]
        call void %Py_IncRef(ptr %result)
        %last = load ptr, ptr %cleanup
        call i64 %last(ptr %own, ptr %cleanup)
        call void %PyMem_Free(ptr %memory)
        ret ptr %result
}}"""


def module() -> str:
    """LLVM declares the intrinsics by itself."""
    return "".join([_entry(), *(_routine(*each) for each in BODIES.items())])
