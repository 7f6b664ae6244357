import pytest

from tests.support.engine_reference import Reference, script
from tests.support.rig import Rig
from tests.support.tiny_models import write_head, write_target, write_tokenizer


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("engine")


@pytest.fixture(scope="session")
def reference(tiny_folder):
    model = write_target(tiny_folder / "target")
    write_tokenizer(tiny_folder / "target")
    return Reference(model)


@pytest.fixture(scope="session")
def tiny_rig(tiny_folder, reference):
    """Makes a Rig with trees of 16 nodes, a `kind` of draft model, or a scripted `tree`."""

    def make(kind=None, tree=None, **options):
        draft = kind and tiny_folder / kind
        if kind == "standalone" and not draft.exists():
            write_target(draft, noise=0.002)
        elif kind and not draft.exists():
            write_head(draft, kind)
        sizes = {"speculative_num_draft_tokens": 16, "max_batch_tokens": 128, "dtype": "float32"}
        rig = Rig(tiny_folder / "target", draft, **sizes | options)
        return script(rig, reference, tree) if tree else rig

    return make
