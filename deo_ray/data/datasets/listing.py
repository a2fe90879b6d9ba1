"""The files of a data set, found by the ends of their paths."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from deo_ray import storage
from deo_ray.classes import tidy
from deo_ray.data.source import Item
from deo_ray.errors import InputError


def read_table(url: str) -> list[list[str]]:
    """The rows of a table or a list, with commas, semicolons or tabs between cells."""
    text = storage.read_text(url)
    if not text.strip():
        raise InputError(f"{url} is empty")
    # By the lines that have each, since a title may have none and a cell may hold another.
    bare = re.sub('"[^"]*"', "", text[:100_000]).splitlines()
    delimiter = max("\t,;", key=lambda mark: sum(mark in line for line in bare))
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [cells for row in rows if any(cells := [tidy(cell) for cell in row])]
    except csv.Error as error:
        raise InputError(f"{url} is not a table, near line {rows.line_num}: {error}. Is a quote left open?") from None


class Listing:
    def __init__(self, roots: list[str]) -> None:
        self.name = ", ".join(roots)
        self.files: dict[str, dict[str, Any]] = {}
        for root in roots:
            storage.check_bucket(root)
            if not storage.exists(root):
                raise InputError(f"{root} does not exist")
            self.files |= {url: entry for url, entry in storage.list_files(root).items() if "/._" not in url}

    def matches(self, pattern: str) -> Iterator[re.Match[str]]:
        """Files whose paths end in the pattern, which starts at a folder or file name. `.string` is the URL."""
        compiled = re.compile(f"/(?:{pattern})$", re.IGNORECASE)
        return filter(None, map(compiled.search, self.files))

    def by_group(self, pattern: str) -> dict[str, str]:
        """URLs by the text of the pattern's first group, in lower case."""
        return {match[1].lower(): match.string for match in self.matches(pattern)}

    def one(self, pattern: str) -> str:
        found = next(self.matches(pattern), None)
        if found is None:
            raise InputError(f"{self.name} lacks {pattern.replace(chr(92), '')}")
        return found.string

    def stamped(self, item: Item) -> Item:
        """The item with the size and version of its files."""
        urls = [url for url in (item.image, item.labels, item.after, item.sharp) if url]
        entries = [
            e for url in urls for e in ([self.files[url]] if url in self.files else storage.list_files(url).values())
        ]
        return replace(item, size=sum(entry["size"] for entry in entries), version=str(entries))
