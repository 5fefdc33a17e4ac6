"""In a checkout, makes the top-level folder `kernels` importable as `tiledsl.kernels`.

A wheel has that folder at `tiledsl/kernels/`, and Python prefers a package to this module.
"""

import importlib.util
import sys
from pathlib import Path

_spec = importlib.util.spec_from_file_location(
    __name__, Path(__file__).parents[1] / "kernels" / "__init__.py"
)
assert _spec is not None and _spec.loader is not None
sys.modules[__name__] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
