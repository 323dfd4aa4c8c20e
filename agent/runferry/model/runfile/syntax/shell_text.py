"""Shell text is taken as it is. So what an editor left in it, unseen, must not change what it does."""

import re

from runferry.model.common.yaml import Located

_BLANKS_AFTER_BACKSLASH = re.compile(r"^[^#\n]*(?<!\\)\\[ \t]+$", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? ?['"\\]?([A-Za-z_]\w*)""")
_WORD_AND_BLANKS = re.compile(r"^\t*(\w+)[ \t]+$", re.MULTILINE)


def refuse_invisible_faults(text: str, start: Located) -> None:
    def line_of(match: re.Match[str]) -> Located:
        return Located(start.file, start.line + text.count("\n", 0, match.start()))

    if "\r" in text and "\n" not in text:
        raise start.error("its lines end in CR alone, which the shell reads as one line. Save it with LF.")
    if not any(ending in text + "\n" for ending in (" \n", "\t\n")):
        return
    if match := _BLANKS_AFTER_BACKSLASH.search(text):
        raise line_of(match).error(
            "spaces follow the \\ at the end of this line, so it does not continue. Remove them."
        )
    end_words = set(_HERE_DOCUMENT.findall(text))
    for match in _WORD_AND_BLANKS.finditer(text):
        if match[1] in end_words:  # the commands after it would never run, and the job could pass
            raise line_of(match).error(
                "spaces follow this word, so it does not end its here-document. Remove them."
            )
