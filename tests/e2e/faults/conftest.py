import pytest

from tests.e2e.faults.cluster import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A model's folder, and the model as transformers runs it."""
    folder = tmp_path_factory.mktemp("faults")
    return folder, write_model(folder)
