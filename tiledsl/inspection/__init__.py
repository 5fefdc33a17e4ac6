"""Shows what the compiler made of a kernel: as a report, and as a page to explore."""

from .explorer import explorer_page, notebook_html
from .report import explain

__all__ = ["explain", "explorer_page", "notebook_html"]
