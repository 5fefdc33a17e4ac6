"""Random kernels must compile, and agree with the NumPy model on `cpu` and on `sim` or `cuda`.

TILEDSL_FUZZ_KERNELS=N runs N distinct kernels, in shards that `pytest -n` spreads.
TILEDSL_FUZZ_SEED picks other kernels, and TILEDSL_FUZZ_SHRINK=1 shortens those that fail.
"""

import itertools
import os
import random
import traceback
import zlib

import hypothesis
import pytest
from fuzz.cases import fault_of, shrunk, signature
from fuzz.rules import generate
from hypothesis import strategies

IS_LONG = "TILEDSL_FUZZ_KERNELS" in os.environ
KERNELS = int(os.environ.get("TILEDSL_FUZZ_KERNELS", 48))
SEED = os.environ.get("TILEDSL_FUZZ_SEED", "0")
SHARDS = min(KERNELS, 64 if IS_LONG else 4)

pytestmark = pytest.mark.filterwarnings("ignore::tiledsl.CompileWarning")

cases = strategies.randoms(use_true_random=False).map(generate).filter(bool)


@pytest.mark.skipif(IS_LONG, reason="the long mode counts its kernels")
@hypothesis.settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(hypothesis.HealthCheck),
)
@hypothesis.given(cases)
def test_kernels_that_hypothesis_draws_agree(case):
    hypothesis.note(case.reproduction())
    if fault := fault_of(case):
        raise fault


def distinct_cases(shard):
    """Shards have seeds of their own, and a case has too many random parts to recur in another."""
    seen = set()
    for number in itertools.count():
        case = generate(random.Random(f"{SEED} {shard} {number}"))
        if case and (key := zlib.crc32(case.reproduction().encode())) not in seen:
            seen.add(key)
            yield case


@pytest.mark.parametrize("shard", range(SHARDS))
def test_seeded_kernels_agree(shard, record_property):
    wanted, faults = len(range(shard, KERNELS, SHARDS)), {}
    for case in itertools.islice(distinct_cases(shard), wanted):
        if fault := fault_of(case, assemble=IS_LONG):
            faults.setdefault(signature(fault), []).append((case, fault))
    failed = sum(map(len, faults.values()))
    record_property("kernels", {"agreed": wanted - failed, "failed": failed})
    if faults:
        pytest.fail("\n".join(map(report, faults.values())), pytrace=False)


def report(alike):
    """The shortest of some failures that look alike, and then the others."""
    alike = sorted(alike, key=lambda pair: len(pair[0].source))
    parts = []
    for case, fault in alike:
        if os.environ.get("TILEDSL_FUZZ_SHRINK") and not parts:
            case = shrunk(case, fault, assemble=IS_LONG)
            fault = fault_of(case, assemble=IS_LONG)
        trace = "".join(traceback.format_exception(fault, limit=-4))
        parts.append(f"# {signature(fault)}\n{case.reproduction()}\n{trace}")
    return "\n".join(parts)
