import zipfile

from tests.support.paths import ROOT


def test_the_wheel_holds_both_packages_and_the_protos(tmp_path):
    from hatchling.builders.wheel import WheelBuilder  # The GPU tests run without it.

    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    tops = {name.split("/")[0] for name in names if ".dist-info/" not in name}
    assert tops == {"longstride", "longstride_kernels"}
    protos = {f"longstride/{path.relative_to(ROOT)}" for path in ROOT.glob("protos/**/*.proto")}
    assert protos and protos <= names
    assert {"longstride/v1/inference_pb2.py", "longstride/py.typed"} <= names
