"""Checks a gradient by finite differences, with every float of the kernel's IR made f64."""

import numpy as np

from tiledsl.autodiff.parameters import Size
from tiledsl.autodiff.programs import Forward
from tiledsl.codegen.access_facts import Geometry
from tiledsl.frontend.parameters import Role
from tiledsl.frontend.tracing import trace_kernel
from tiledsl.gradients.derivatives import operands_of
from tiledsl.ir.core import Constant
from tiledsl.ir.dtypes import f64
from tiledsl.ir.interpreter import interpret
from tiledsl.ir.preamble import Preamble, on_host
from tiledsl.ir.rewrite import Rewriter
from tiledsl.runtime.devices.cpu import _on_host, _run_ptx

from . import wide


class HasBits(Exception):
    """The kernel reads the bits of a float, or an address, so it means something else in f64."""


class _Widener(Rewriter):
    def __getitem__(self, value):
        is_float = isinstance(value, Constant) and value.dtype.is_float
        return Constant(value.number, f64) if is_float else super().__getitem__(value)

    def type_of(self, value):
        return (
            type(value.type)(
                f64, *[getattr(value.type, "rank", None) or getattr(value.type, "shape", 0)]
            )
            if value.dtype.is_float
            else value.type
        )

    def rewrite(self, op):
        values = *op.operands, *op.results
        has_bits = op.kind in ("bitcast", "inline_ptx") and any(v.dtype.is_float for v in values)
        if has_bits or op.kind in ("pointer", "item"):
            raise HasBits
        return self.copy(op)

    def run(self):
        parameters = list(map(self.argument, self.kernel.body.arguments))
        self.builder.scopes[0].region.arguments = parameters
        return super().run()


def _geometries(given):
    def of(x):
        is_array = isinstance(x, np.ndarray)
        return (
            Geometry(
                x.shape, tuple(s // x.itemsize * (n != 1) for s, n in zip(x.strides, x.shape)), 0
            )
            if is_array
            else x
        )

    return {value: x if value.is_scalar else of(x) for value, x in given.items()}


def _launch(kernel, given):
    sizes = _geometries(given)
    arguments = [
        np.int64((sizes[v.array].shape if v.kind == "dim" else sizes[v.array].strides)[v.axis])
        if isinstance(v, Size)
        else given[v]
        for v in kernel.body.arguments
    ]
    grid = Preamble(kernel).grid(
        list(_geometries(dict(zip(kernel.body.arguments, arguments))).values())
    )
    interpret(kernel, arguments, grid, _run_ptx, lambda address: None)


def _allocate(given, workspaces):
    for each in workspaces:
        shape, dtype = on_host(each.extents, _geometries(given)), each.array.dtype
        given[each.array] = np.full(shape, np.nan if dtype.is_float else 1, dtype.numpy)


def slopes(kernel, values, step=1e-6):
    """For each float input: its derived slope in a random direction, and the measured one."""
    function, random = kernel._definition, np.random.default_rng(0)
    call = kernel._prepare(function.parameters, values, kernel._grid)
    form, (leaves, _) = (
        call.variants.interface.call,
        operands_of(function.parameters, values, kernel._grid),
    )
    given = function.function, function.source, function.parameters, form, call.geometries
    traced = _Widener(trace_kernel(*given, keeps_rules=True).kernel).run()
    parameters = traced.body.arguments
    first = {
        v: wide(x) if v.dtype.is_float else x
        for v, x in zip(parameters, map(_on_host, call.arguments))
    }
    roles = {v: leaf for v, leaf in zip(parameters, leaves) if v.dtype.is_float}
    inputs = [v for v, leaf in roles.items() if leaf.role is Role.TENSOR]
    outputs = [v for v, leaf in zip(parameters, leaves) if leaf.is_returned]
    if not inputs or any(leaf.is_list for leaf in leaves):
        return {}
    # Rounded or repeated data has ties, at which no slope can be measured.
    first |= {v: np.asarray(first[v] * random.uniform(0.99, 1.01, first[v].shape)) for v in inputs}
    program = Forward(traced, inputs, outputs, _geometries(first))

    def forward(changes):
        given = {
            v: x.copy() if isinstance(x, np.ndarray) else x for v, x in first.items()
        } | changes
        _allocate(given, program.saved)
        _launch(program.kernel, given)
        return given

    given = forward({})
    cotangents = program.cotangent_parameters([f64] * len(program.outputs))
    finite = {v: np.isfinite(given[v]) for v in cotangents}
    given |= {
        cotangents[v]: np.asarray(random.standard_normal(own.shape) * own)
        for v, own in finite.items()
    }
    backward = program.backward(
        cotangents,
        _geometries({v: given[v] for v in (*parameters, *cotangents.values())}),
    )
    given |= {backward.gradients[v]: np.full(first[v].shape, np.nan) for v in inputs}
    _allocate(given, backward.workspaces)
    for each in backward.kernels:
        _launch(each, given)

    found = {}
    for v in inputs:
        direction = random.standard_normal(first[v].shape) * np.isfinite(first[v])
        above, below = (forward({v: np.asarray(first[v] + d * direction)}) for d in (step, -step))
        with np.errstate(invalid="ignore"):
            changes = [
                np.where(finite[y], above[y] - below[y], 0) * given[dy]
                for y, dy in cotangents.items()
            ]
        found[v.name] = (
            (given[backward.gradients[v]] * direction).sum(),
            sum(map(np.sum, changes)) / (2 * step),
        )
    return found
