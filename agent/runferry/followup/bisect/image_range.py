"""Lists the images between the last verified one and the one that failed, oldest first."""

import asyncio
import re
from fnmatch import fnmatchcase

from runferry.errors import InputError
from runferry.model.common.base import Value
from runferry.model.common.images import Reference
from runferry.registry.client import Registry

MAX_TAGS = 1000  # looked at, newest first
TAGS_AT_ONCE = 8


class Image(Value):
    """One image of the range: its name for people, and its name by digest."""

    name: str  # by tag, where it has one
    pinned: str


class ImageRange(Value):
    """The images to search, from the verified one to the one that failed. `note` says why some may be missing."""

    images: tuple[Image, ...]
    note: str = ""


async def find_image_range(
    registry: Registry, verified: Reference, failed: Reference, glob: str
) -> ImageRange:
    """The verified tag may be in another repository. If it names the image that failed, the range has only that one."""
    good = await registry.resolve(verified)
    if good is None:
        raise InputError(f"There is no verified image {verified} to compare with")
    first, last = Image(name=str(verified), pinned=str(good)), Image(name=str(failed), pinned=str(failed))
    if good.version == failed.version:
        return ImageRange(images=(first,))
    dated = await _dated_since(registry, failed, glob, good.version)
    tags = {digest: str(failed.at(tag)) for tag, digest in reversed(dated)}  # an image's oldest tag
    last = Image(name=tags.get(failed.version, last.name), pinned=last.pinned)
    if not dated or dated[0][1] != good.version:
        note = f"No tag that matches {glob} names the verified image, so the images between are unknown"
        return ImageRange(images=(first, last), note=note)
    digests = list(dict.fromkeys(digest for _, digest in dated))
    if failed.version not in digests:
        note = f"The image that failed has no newer tag that matches {glob}, and was taken as the newest"
        digests.append(failed.version)
    else:
        note = ""
    before = digests[: digests.index(failed.version)]
    images = [Image(name=tags[digest], pinned=str(failed.at(digest))) for digest in before]
    return ImageRange(images=(*images, last), note=note)


async def _dated_since(registry: Registry, image: Reference, glob: str, digest: str) -> list[tuple[str, str]]:
    """Tags and their digests, oldest first, from the newest tag of this digest on."""
    matching = [tag for tag in await registry.tags(image) if fnmatchcase(tag, glob)]
    tags = sorted(matching, key=_by_number, reverse=True)[:MAX_TAGS]
    found: list[tuple[str, str]] = []
    for start in range(0, len(tags), TAGS_AT_ONCE):
        batch = tags[start : start + TAGS_AT_ONCE]
        answers = await asyncio.gather(
            *(registry.resolve(image.at(tag)) for tag in batch), return_exceptions=True
        )
        for tag, answer in zip(batch, answers, strict=True):
            if isinstance(answer, BaseException):
                raise answer
            if answer:
                found.insert(0, (tag, answer.version))
                if answer.version == digest:
                    return found
    return found


def _by_number(tag: str) -> str:
    """A sort key that puts nightly-9 before nightly-10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(30), tag)
