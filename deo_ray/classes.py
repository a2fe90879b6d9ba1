"""Class names as people type them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from deo_ray.errors import InputError, LimitError

UNLABELLED = 255
MAX_LABEL_CLASSES = 255
MAX_PROMPTED_CLASSES = 1024
MAX_PHRASINGS = 16
SEPARATORS = ",;，、"


def tidy(name: str) -> str:
    return " ".join(re.sub("[\0\ufeff\u200b]", "", unicodedata.normalize("NFC", name)).split())


def fold(name: str) -> str:
    """The form in which two spellings of one name are equal."""
    return tidy(name).casefold()


def split_list(text: str) -> list[str]:
    """Entries between commas, semicolons or line ends. Among several lines, one in quotes is one entry."""
    lines = [line for line in map(tidy, text.splitlines()) if line and not line.startswith("# ")]
    rows = [line.rstrip(SEPARATORS) for line in lines]
    cells = [[row] if lines[1:] and re.fullmatch('"[^"]*"', row) else re.split(f"[{SEPARATORS}]", row) for row in rows]
    is_wrapped = all(line != row for line, row in zip(lines[:-1], rows, strict=False))
    if not is_wrapped and (divided := [row for row, own in zip(rows, cells, strict=True) if own[1:]]):
        if all(own[0].strip().isdigit() for own in cells[1:]):
            raise InputError(f"the line {divided[-1]!r} looks like a value and its name. Write each like 1=water")
        if len(divided) < len(rows):
            raise InputError(f"the line {divided[0]!r} could be one entry or several. Quote it, or give each a line")
    return [tidy(entry).strip('"“”') for own in cells for entry in own]


def check_names(names: Sequence[str], limit: int = MAX_LABEL_CLASSES) -> list[str]:
    names = [tidy(name) for name in names]
    if not names:
        raise InputError("no classes were given. Name them like this: road,low vegetation,car")
    if len(names) > limit:
        raise LimitError(f"{len(names)} classes were given, and the limit is {limit}")
    seen = set()
    for position, name in enumerate(names, 1):
        if not name:
            raise InputError(f"class {position} is blank. Is there a doubled comma?")
        if fold(name) in seen:
            raise InputError(f"the class {name!r} is given twice")
        seen.add(fold(name))
    return names


def check_threshold(threshold: float) -> None:
    if not 0 < threshold < 1:
        raise InputError(f"the threshold is a probability between 0 and 1, not {threshold}")


@dataclass(frozen=True)
class Prompts:
    """Classes named in words."""

    names: tuple[str, ...]
    phrasings: tuple[tuple[str, ...], ...]

    @staticmethod
    def parse(entries: Sequence[str]) -> "Prompts":
        """Each entry is a class: "road", or "road|street|highway", which is named by its first phrasing."""
        phrasings = tuple(tuple(tidy(phrase) for phrase in entry.split("|")) for entry in entries)
        names = check_names([own[0] for own in phrasings], MAX_PROMPTED_CLASSES)
        for own in phrasings:
            if "" in own or len(own) > MAX_PHRASINGS:
                raise InputError(f"the class {own[0]!r} has a blank phrasing, or more than {MAX_PHRASINGS}")
        return Prompts(tuple(names), phrasings)

    def in_fixed_order(self) -> list[int]:
        """AnyUp's output depends on the order of the classes, so the model always sees them sorted."""
        return sorted(range(len(self.names)), key=lambda index: sorted(map(fold, self.phrasings[index])))
