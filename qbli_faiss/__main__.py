"""The entry point of `qbli` and of `python -m qbli_faiss`."""

import atexit
import gc

lazy from qbli_faiss import cli

GC_ALLOCATION_THRESHOLD = 50_000


def main() -> None:
    """Run the command line, without the garbage collections that take a third of a short command's time."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)  # Imports allocate many objects and free few.
    atexit.register(gc.freeze)  # Shutdown would traverse them all several times.
    cli.main()


if __name__ == "__main__":
    main()
