"""The little that host functions use of tiledsl's private parts. The kernels use none.

While a plan is made, sizes are symbols. What would read one's value has a twin here that does not.
"""

from tiledsl.codegen.targets import Target
from tiledsl.gradients.vjp import backward_of, run_backward
from tiledsl.ir.analysis.symbols import Symbolic, index, maximum, minimum, remembered, value_of
from tiledsl.runtime.arrays.allocation import empty
from tiledsl.runtime.devices import current_target
from tiledsl.runtime.interop.tracers import outside_dynamo
from tiledsl.runtime.plans.functions import planned

__all__ = [
    "Symbolic",
    "Target",
    "backward_of",
    "current_target",
    "empty",
    "index",
    "maximum",
    "minimum",
    "outside_dynamo",
    "planned",
    "remembered",
    "run_backward",
    "value_of",
]
