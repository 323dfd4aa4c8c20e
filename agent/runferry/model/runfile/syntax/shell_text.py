"""Shell text is taken as it is. So text that would not do what it seems to do is refused."""

import re
import shlex

from runferry.model.common.yaml import Located

_BLANKS_AFTER_BACKSLASH = re.compile(r"^[^#\n]*(?<!\\)\\[ \t]+$", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"""(?<!<)<<-? ?['"\\]?([A-Za-z_]\w*)""")
_WORD_AND_BLANKS = re.compile(r"^\t*(\w+)[ \t]+$", re.MULTILINE)
_DIRECTIVE = re.compile(r"^[ \t]*#SBATCH[ \t]+(-.*)", re.MULTILINE)
_OPTION = re.compile(r"(?<!\S)(?:--([\w-]+)|-(\w))")
_KEYS_OF_OPTIONS = {
    "nodes": ("nodes", "N"),
    "gpus-per-node": ("gpus-per-node", "gpus", "gres", "G"),
    "tasks-per-node": ("ntasks-per-node", "ntasks", "n"),
    "cpus-per-node": ("cpus-per-task", "c"),
    "memory": ("mem",),
    "timeout-minutes": ("time", "t"),
}


def refuse_invisible_faults(text: str, start: Located) -> None:
    if "\r" in text and "\n" not in text:
        raise start.error("its lines end in CR alone, which the shell reads as one line. Save it with LF.")
    if not any(ending in text + "\n" for ending in (" \n", "\t\n")):
        return
    if match := _BLANKS_AFTER_BACKSLASH.search(text):
        raise start.within(text, match.start()).error(
            "spaces follow the \\ at the end of this line, so it does not continue. Remove them."
        )
    end_words = set(_HERE_DOCUMENT.findall(text))
    for match in _WORD_AND_BLANKS.finditer(text):
        if match[1] in end_words:  # the commands after it would never run, and the job could pass
            raise start.within(text, match.start()).error(
                "spaces follow this word, so it does not end its here-document. Remove them."
            )


def refuse_sbatch_lines(text: str, start: Located) -> None:
    """In `run` they are only comments, so the job would pass without the nodes and GPUs that they ask for."""
    first = _DIRECTIVE.search(text)
    if not first or _may_be_data(text[: first.start()]):
        return
    options = [long or short for long, short in _OPTION.findall(" ".join(_DIRECTIVE.findall(text)))]
    known = {option: key for key, names in _KEYS_OF_OPTIONS.items() for option in names}
    keys = dict.fromkeys(f"'{known.get(option, 'slurm')}'" for option in options)
    raise start.within(text, first.start()).error(
        f"#SBATCH lines have no effect in 'run'. Write them as the job's keys {', '.join(keys)}, "
        "or move the text to a file and name it with 'script'."
    )


def _may_be_data(before: str) -> bool:
    """Whether what follows may be in a here-document or in quotes, as a script for the job's own sbatch is."""
    try:
        shlex.split(before, comments=True)
    except ValueError:
        return True
    return bool(_HERE_DOCUMENT.search(before))
