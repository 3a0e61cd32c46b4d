import importlib
from pathlib import Path

import pytest


@pytest.fixture
def import_study(monkeypatch):
    """Return a function that imports a module of examples/studies, with that directory on `sys.path`."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "studies")
    return importlib.import_module
