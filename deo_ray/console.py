"""Messages and progress bars. They go to stderr, so that stdout holds only results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

# File and class names are shown as they are, never read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Advance = Callable[[int, int], None]  # (done, total)


def say(message: str) -> None:
    console.print(message)


@contextmanager
def progress_bar(description: str) -> Iterator[Advance]:
    """The bar appears with the first report, so that an early refusal is the only thing on the screen."""
    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    task = bar.add_task(description)

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
