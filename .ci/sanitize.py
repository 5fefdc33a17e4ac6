"""Runs NVIDIA's memcheck and racecheck over the GPU tests: python .ci/sanitize.py [pytest args]

It needs a GPU, and compute-sanitizer from the CUDA toolkit.
"""

import os
import subprocess
import sys

KERNELS = [
    "tests/examples",
    "tests/kernels/test_library.py",
    "tests/codegen/test_long_rows.py",
    "tests/codegen/test_product_loops.py",
]

if __name__ == "__main__":
    pytest = [sys.executable, "-m", "pytest", "-q", "-n", "8", *(sys.argv[1:] or KERNELS)]
    sanitizer = ["compute-sanitizer", "--target-processes", "all", "--error-exitcode", "1"]
    environment = os.environ | {"TILEDSL_DEVICE": "cuda"}
    runs = [
        subprocess.Popen([*sanitizer, "--tool", tool, *pytest], env=environment)
        for tool in ("memcheck", "racecheck")
    ]
    sys.exit(any([run.wait() for run in runs]))  # noqa: C419
