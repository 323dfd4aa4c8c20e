"""A job's three names: `name` for people, `slug` for folders, and `id` for clusters."""

import base64
import hashlib
import re
import unicodedata
from collections import Counter

from runferry.model.runfile.syntax.shapes import CONTROL_CHARACTER

MAX_NAME = 100
MAX_SLUG = 64
MAX_ID = 36
_ID_HASH = 14  # 70 bits: among a billion jobs of one name, the chance of any clash is under 1 in 2,000
_SHORT_HASH = 8


def unique_names(wanted: list[str]) -> list[str]:
    """Printable, short enough for a check, and numbered where they repeat."""
    names = [shortened(CONTROL_CHARACTER.sub(" ", name)) for name in wanted]
    taken = set(names)
    last_number: dict[str, int] = {}
    result = []
    for name in names:
        unique = name
        if name in last_number:
            while unique in taken:
                last_number[name] += 1
                unique = f"{name} #{last_number[name]}"
            taken.add(unique)
        last_number.setdefault(name, 1)
        result.append(unique)
    return result


def slugs(names: list[str]) -> list[str]:
    """Safe as folder names, also where case is ignored. With no dot, none is result.json or sitrep.json."""
    words = [_words(name, "A-Za-z0-9_") or "job" for name in names]
    words = [
        name if re.fullmatch(r"\w[\w-]*", name, re.ASCII) else word
        for name, word in zip(names, words, strict=True)
    ]
    uses = Counter(word.lower() for word in words)
    plain_uses = Counter(name.lower() for name in names)
    taken = set(uses)
    result = []
    for name, word in zip(names, words, strict=True):
        counts = plain_uses if word == name else uses
        slug = word
        if counts[word.lower()] > 1 or len(word) > MAX_SLUG:
            while slug.lower() in taken:
                slug = f"{word[: MAX_SLUG - _SHORT_HASH - 1]}-{_digest(name + slug, _SHORT_HASH)}"
            taken.add(slug.lower())
        result.append(slug)
    return result


def job_id(request_id: str, name: str) -> str:
    """A DNS-1035 label, which a Kubernetes Service may have as its name."""
    words = _words(name, "A-Za-z0-9").lower()
    start = words if words[:1].isalpha() else f"job-{words}"
    return f"{start[: MAX_ID - _ID_HASH - 1].rstrip('-')}-{_digest(f'{request_id} {name}', _ID_HASH)}"


def with_suffix(name: str, suffix: str) -> str:
    """A request's name or concurrency group, for one of several uses of its run file."""
    return f"{name} ({CONTROL_CHARACTER.sub(' ', suffix)})" if suffix else name


def shortened(name: str) -> str:
    if len(name) <= MAX_NAME:
        return name
    return f"{name[: MAX_NAME - _SHORT_HASH - 4]}... {_digest(name, _SHORT_HASH)}"


def _words(name: str, allowed: str) -> str:
    without_accents = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name))
    return re.sub(f"[^{allowed}]+", "-", without_accents).strip("-")


def _digest(text: str, length: int) -> str:
    return base64.b32encode(hashlib.sha256(text.encode()).digest()).decode().lower()[:length]
