"""The Hypothesis profile, and the fixtures for real data sets, that all tests share."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """Return the directory of real data sets. Skip the test if FARFOLD_TEST_DATA is not set."""
    data_directory = os.environ.get("FARFOLD_TEST_DATA")
    if not data_directory:
        pytest.skip("FARFOLD_TEST_DATA is not set to the directory of real data sets")
    return Path(data_directory)


@pytest.fixture(scope="session")
def reference(data):
    """Return the reference values that were computed in R."""
    return json.loads((data / "reference.json").read_text())
