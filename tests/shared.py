"""The reference data kept beside the checkout; tests that need them skip when they are absent."""

import json
from pathlib import Path

import pandas as pd
import pytest

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


def get_shared_path(name):
    path = SHARED_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which has its own licence and is not in the repository")
    return path


def read_shared_table(name):
    return pd.read_csv(get_shared_path(name))


def read_shared_json(name):
    return json.loads(get_shared_path(name).read_text())
