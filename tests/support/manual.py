"""Reads the manual's tables and the files that its guides tell the reader to save."""

import re

from tests.support.lab import ROOT

_SAVED_FILE = re.compile(r"[Ss]ave\s+this\s+as\s+`([^`]+)`:\n\n```\w+\n(.*?)^```", re.M | re.S)


def text_of(page):
    return (ROOT / "docs" / page).read_text()


def rows_under(page, heading):
    """The rows, as lists of cells, of each table whose first column has this heading."""
    tables = re.findall(rf"^\| {heading} \|.*\n\|---.*\n((?:\|.*\n)+)", text_of(page), re.M)
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in "".join(tables).splitlines()]


def names_in(cell):
    """The first word of each piece of code."""
    return [code.split()[0] for code in re.findall(r"`([^`]+)`", cell)]


def names_under(page, heading):
    return {name for row in rows_under(page, heading) for name in names_in(row[0])}


def saved_files(page):
    return dict(_SAVED_FILE.findall(text_of(page)))


def commands_of(page):
    """The lines of the `sh` blocks that are no files. Commands that need a cluster are in `bash` blocks."""
    blocks = re.findall(r"^```sh\n(.*?)^```", _SAVED_FILE.sub("", text_of(page)), re.M | re.S)
    return "".join(blocks).splitlines()
