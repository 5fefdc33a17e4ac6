"""What the commands share in speaking to the user."""

from __future__ import annotations

import os
import sys


class UsageError(Exception):
    """A mistake in the command line."""


def print_code(text: str, language: str) -> None:
    """In colour on a terminal, and untouched into a pipe."""
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        from pygments import highlight
        from pygments.formatters import TerminalFormatter

        from ..inspection.lexers import TERMINAL_COLOURS, lexer

        text = highlight(text, lexer(language), TerminalFormatter(colorscheme=TERMINAL_COLOURS))
    sys.stdout.write(text)


def print_table(rows: dict[str, object]) -> None:
    width = max(map(len, rows)) + 2
    for name, value in rows.items():
        print(f"{name:<{width}}{value}")
