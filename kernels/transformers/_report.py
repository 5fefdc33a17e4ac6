"""What `patch` did."""

import re
from dataclasses import dataclass, field


@dataclass
class Report:
    """Each maps the names of modules, as in `named_modules()`, to a few words."""

    replaced: dict[str, str] = field(default_factory=dict)
    """What each module now runs."""
    left: dict[str, str] = field(default_factory=dict)
    """Why a module, or a part of it, keeps the original code."""

    def __str__(self) -> str:
        sections = {"Replaced": self.replaced, "Left": self.left}
        return "\n".join(
            "\n".join([f"{title}:", *_lines(notes)]) for title, notes in sections.items() if notes
        )


def _lines(notes: dict[str, str]) -> list[str]:
    """Layers that differ only in their numbers share a line."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), note), []).append(name or "(the model)")
    return [
        f"  {pattern} ({len(names)}): {note}" if names[1:] else f"  {names[0]}: {note}"
        for (pattern, note), names in groups.items()
    ]
