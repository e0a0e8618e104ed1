"""The `qbli` command, without the cost of a new process."""

from typer.testing import CliRunner

from qbli_faiss.cli import app


def invoke_command(*arguments):
    """Return Typer's result. An error of the library is its `exception`."""
    return CliRunner().invoke(app, list(map(str, arguments)))
