from tests.support.engine_fixtures import reference, tiny_folder, tiny_rig  # noqa: F401
