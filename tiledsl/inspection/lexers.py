"""Syntax highlighting for each stage, on a terminal and in the explorer."""

from __future__ import annotations

from typing import Any

from pygments import token
from pygments.lexer import RegexLexer
from pygments.lexers import get_lexer_by_name

from ..ir.dtypes import DTYPES

TERMINAL_COLOURS = {
    kind: (colour, colour)  # Pygments wants one for a light background and one for a dark.
    for kind, colour in {
        token.Token: "",
        token.Comment: "brightblack",
        token.Keyword: "magenta",
        token.Keyword.Type: "cyan",
        token.Name.Function: "brightblue",
        token.Name.Decorator: "yellow",
        token.Name.Attribute: "yellow",
        token.Number: "red",
        token.String: "green",
        token.Generic.Heading: "**",
    }.items()
}
_COMMON = [
    (r'"(\\.|[^"\\\n])*"', token.String),
    (r"%[\w.]+", token.Name.Variable),
    (r"-?(0[xfd][0-9a-fA-F]+|inf\b|\d[\d.]*(e[-+]?\d+)?)", token.Number),
]
_REST = [(r"\w+|[ \t]+|\n|.", token.Text)]
_RULES = {
    "ir": [
        (r"#.*", token.Comment),
        (r"@\d+", token.Name.Decorator),
        (r"(tile_ir|kernel|layout|for|if|yield)\b", token.Keyword),
        (rf"({'|'.join(DTYPES)})\b|(array|shared|ring)(?=<)", token.Keyword.Type),
        (r"[a-z]\w*(?=\()", token.Name.Function),
        (r"[a-z]\w*(?==)", token.Name.Attribute),
        *_COMMON,
        *_REST,
    ],
    # Pygments' own PTX lexer predates wgmma, TMA and `::`.
    "ptx": [
        (r"(?<![\w\]])\.\w+", token.Keyword),
        (r"\$\w+|@!?", token.Name.Decorator),
        (r"[a-z]\w*(\.[\w:]+)+|(bra|ret|trap|exit)\b", token.Name.Function),
        *_COMMON,
        *_REST,
    ],
    "report": [
        (r"^\S.*", token.Generic.Heading),
        (r"^  (\S+:\d+|the whole kernel)", token.Name.Function),
        (r"(why|try):", token.Keyword),
        *_REST,
    ],
}


def lexer(language: str) -> Any:
    """For `ir`, `ptx`, `report`, or any language that Pygments knows."""
    if language not in _RULES:
        return get_lexer_by_name(language, stripnl=False)
    return type(language, (RegexLexer,), {"tokens": {"root": _RULES[language]}})(stripnl=False)
