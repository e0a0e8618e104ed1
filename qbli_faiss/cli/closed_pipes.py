"""Completion of a command's `--report` after the reader of its output has exited, as `head` does."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import wraps
from typing import Any, TextIO, cast


def finish_report_on_closed_pipe(command: Callable[..., object]) -> Callable[..., object]:
    """Wrap `command` so that a closed output pipe does not stop it if its `report` argument is set."""

    @wraps(command)
    def run_command(**arguments: object) -> object:
        if not arguments.get("report"):
            return command(**arguments)
        with (
            _tolerate_closed_pipe(sys.stdout) as stdout,
            _tolerate_closed_pipe(sys.stderr) as stderr,
            redirect_stdout(stdout),
            redirect_stderr(stderr),
        ):
            return command(**arguments)

    return run_command


@contextmanager
def _tolerate_closed_pipe(stream: TextIO) -> Iterator[TextIO]:
    wrapper = _PipeStream(stream)
    try:
        yield cast("TextIO", wrapper)
    finally:
        wrapper.flush()


class _PipeStream:
    """A text stream that discards its output once its pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discard_after_broken_pipe():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discard_after_broken_pipe():
            self._stream.flush()

    @contextmanager
    def _discard_after_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            # Replacing the descriptor also lets the interpreter's final flush succeed.
            with open(os.devnull, "wb") as null_file:  # noqa: PTH123
                os.dup2(null_file.fileno(), self._stream.fileno())
