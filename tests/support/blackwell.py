"""The switch for the wider tests of Blackwell's targets, which CI has no time for."""

import os

import pytest

IS_WIDE = os.environ.get("TILEDSL_BLACKWELL") == "all"


def cases(names, always, wider):
    return pytest.mark.parametrize(names, always + wider * IS_WIDE)
