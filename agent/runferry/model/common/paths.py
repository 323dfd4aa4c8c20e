"""File names that came from a job or over the network, and must stay inside the folder they are put in."""

from pathlib import Path


def is_plain(name: str) -> bool:
    """Whether it is a relative path that only leads downwards."""
    return "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def inside(folder: Path, name: str) -> Path | None:
    """The place for `name`, unless its parts or a link that is already there would lead elsewhere."""
    if not is_plain(name):
        return None
    path = folder / name
    return path if path.resolve() == folder.resolve() / name else None
