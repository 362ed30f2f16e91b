"""What a claim needs to know about the Jupyter kernel that it may run in."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def name() -> str | None:
    """Returns the notebook's file name, or None outside a kernel."""
    if _shell() is None:
        return None
    notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
    return notebook if notebook.endswith(".ipynb") else "notebook"


def running_cell() -> tuple[str, str] | None:
    """Returns the id of the cell that is calling and of this run of it, if the front end gives them."""
    shell = _shell()
    if shell is None:
        return None
    import threading

    if threading.current_thread() is not threading.main_thread():  # it may have outlived its cell
        return None
    request = shell.get_parent() or {}
    cell = request.get("metadata", {}).get("cellId")
    return (cell, request["header"]["msg_id"]) if cell else None


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython and hasattr(ipython, "get_ipython") else None
    return shell if hasattr(shell, "get_parent") else None
