import pytest

from tests.support.engine_reference import right_for, skipping_first_branches


@pytest.fixture(params=["off", "chain", "tree"])
def make_rig(request, tiny_rig):
    """Build rigs with no speculation, or with a scripted chain or tree that gives runs of five."""
    if request.param == "off":
        return lambda **options: tiny_rig(speculation="off", **options)
    tree = right_for(4) if request.param == "chain" else skipping_first_branches
    return lambda **options: tiny_rig(tree=tree, **options)
