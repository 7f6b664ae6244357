import pytest

from tests.e2e.faults.cluster import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny model's folder, and the same model in transformers."""
    folder = tmp_path_factory.mktemp("faults")
    return folder, write_model(folder)
