import pytest

from tests.support.tiny_models import write_head, write_target, write_tokenizer


@pytest.fixture(scope="session")
def tiny_checkpoints(tmp_path_factory):
    """A folder with "target" and "dflash" in it, and the same target in transformers."""
    folder = tmp_path_factory.mktemp("serving")
    model = write_target(folder / "target")
    write_tokenizer(folder / "target")
    write_head(folder / "dflash", "dflash")
    return folder, model
