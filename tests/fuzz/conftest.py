"""Adds up the kernels that the shards ran, which may have been in other processes."""

import collections


def pytest_terminal_summary(terminalreporter):
    counts = collections.Counter()
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            counts.update(dict(report.user_properties).get("kernels", {}))
    if counts:
        listed = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        terminalreporter.write_line(f"random kernels: {listed}")
