"""Writes empty wheels, of which `trainer` and `loader` need different versions of `arrays`."""

from zipfile import ZipFile

for name, version, needs in [
    ("arrays", 1, ""),
    ("arrays", 2, ""),
    ("trainer", 1, "==2"),
    ("loader", 1, "==1"),
]:
    info = f"{name}-{version}.dist-info"
    requires = f"Requires-Dist: arrays{needs}\n" if needs else ""
    with ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
