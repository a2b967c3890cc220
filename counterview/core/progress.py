"""Status lines, progress bars and notices on stderr. Status lines and bars appear only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tqdm import tqdm


def show_status(text: str) -> AbstractContextManager[object]:
    """Show `text` until the context exits."""
    return tqdm(desc=text, bar_format="{desc}…", leave=False, disable=None)


@contextmanager
def show_progress(label: str, total: int, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Show a bar that starts at `done` of `total`, and yield a function that adds a count of finished units."""
    disable = True if done == total else None  # None disables the bar unless stderr is a terminal
    # Batch durations vary by minutes, so `smoothing=0` estimates the remaining time from the overall mean rate.
    with tqdm(desc=label, total=total, initial=done, leave=False, disable=disable, smoothing=0, miniters=1) as bar:
        yield bar.update


def print_notice(text: str) -> None:
    print(text, file=sys.stderr)
