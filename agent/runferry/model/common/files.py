"""Files: text that reads the same whichever editor saved it, names that stay in their folder, and whole writes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runferry.errors import InputError

SAVE_AS_UTF8 = "this is not UTF-8 text (is it UTF-16, or a Windows code page?). Save it as UTF-8."


def read_text(path: Path, shown: str, max_bytes: int) -> str:
    """The file's text without a BOM, with LF line ends. Messages call it `shown`."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{shown}: cannot be read: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise InputError(f"{shown}: is larger than the limit of {max_bytes // 1024} KiB.")
    try:
        return clean_text(data.decode("utf-8-sig"), shown)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{shown}:{line}: {SAVE_AS_UTF8}") from None


def clean_text(text: str, shown: str) -> str:
    """Drop a BOM and turn CRLF into LF, as `read_text` does, in text that arrived in a request."""
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{shown}:{line}: has a NUL character, so {SAVE_AS_UTF8}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def is_plain(name: str) -> bool:
    """Whether it is a relative path that only leads downwards."""
    return "\0" not in name and all(part not in ("", ".", "..") for part in name.split("/"))


def inside(folder: Path, name: str) -> Path | None:
    """The place for `name`, unless its parts or a link that is already there would lead elsewhere."""
    if not is_plain(name):
        return None
    path = folder / name
    return path if path.resolve() == folder.resolve() / name else None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """The block writes a draft, which then takes the path's place. So the file appears whole or not at all."""
    draft = path.with_name(f"{path.name}.new")
    draft.unlink(missing_ok=True)
    yield draft
    draft.replace(path)
