"""Shares the room in a reply among the ends of many logs."""

from collections.abc import Mapping
from dataclasses import dataclass

SMALLEST_SHARE = 500  # characters; less would show nothing useful


@dataclass(frozen=True)
class Tail:
    """The last lines of one job's log."""

    first_line: int  # the number of the text's first line in the whole log, from 0
    text: str  # already readable, with its colour codes; its last line may be unfinished

    def cut_to(self, characters: int) -> "Tail":
        """Keep the last whole lines that fit, or else the end of the last line."""
        start = len(self.text) - characters
        if start <= 0:
            return self
        whole = self.text.find("\n", start - 1, -1) + 1
        text = self.text[whole:] if whole else "…" + self.text[start:]
        return Tail(self.first_line + self.text.count("\n", 0, whole or start), text)


def share_out(wanted: Mapping[str, tuple[int, Tail]], characters: int) -> dict[str, Tail]:
    """Give each (weight, tail) a share by its weight. What a short tail leaves goes to the others."""
    chosen = []
    spare = characters
    for key, (weight, tail) in sorted(wanted.items(), key=lambda item: -item[1][0]):
        least = min(len(tail.text), SMALLEST_SHARE)
        if 0 < least <= spare:
            spare -= least
            chosen.append((key, weight, tail, least))
    weights = sum(weight for _, weight, _, _ in chosen)
    kept = {}
    for key, weight, tail, least in sorted(chosen, key=lambda each: (len(each[2].text) - each[3]) / each[1]):
        more = min(len(tail.text) - least, spare * weight // weights)
        kept[key] = tail.cut_to(least + more)
        spare -= more
        weights -= weight
    return kept
