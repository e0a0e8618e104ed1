"""`demo` and `compile`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import numpy as np
from typer import Argument, Exit, Option, Typer

from qbli_faiss.cli.output import print_failures, print_stderr, show_progress
from qbli_faiss.errors import QbliError, SourceError
lazy from qbli_faiss.collection import Collection
lazy from qbli_faiss.evaluation.datasets import list_sample_images
lazy from qbli_faiss.evaluation.degradations import degrade
lazy from qbli_faiss.evaluation.precompilation import compile_kernels
lazy from qbli_faiss.jit.cache import get_unsaved_kernel_error
lazy from qbli_faiss.reporting.contact_sheet import draw_search_result

app = Typer()


@app.command(epilog="Example: qbli demo ~/Pictures --out demo.png")
def demo(
    image_directory: Annotated[
        Path | None, Argument(metavar="DIR", help="Your images; by default the bundled photographs.")
    ] = None,
    out: Annotated[Path, Option(metavar="FILE", help="The output image.")] = Path("qbli-demo.png"),
    seed: Annotated[int, Option(min=0, metavar="N", help="Selects the image and its degradation.")] = 0,
) -> None:
    """Index some images, simulate a fax of one, search for it, and draw the result."""
    with TemporaryDirectory() as temporary_directory, Collection.create(temporary_directory) as collection:
        with show_progress("Adding") as progress:
            report = collection.add_many(image_directory or list_sample_images(), progress=progress)
        print_failures(report.failures)
        print(f"Indexed {report.added:,} images")
        entries = [entry for entry in collection if entry.page == 1]
        rng = np.random.default_rng(seed)
        for original in (entries[index] for index in rng.permutation(len(entries))):
            if fax := degrade(collection.preview(original.id, 1024), "page", rng):
                break
        else:
            raise SourceError(f"{image_directory}: contains no image that is visible in a simulated fax")
        print(f"Simulated a fax page with {Path(original.id).name}")
        result = collection.search(fax.image, k=4)
        print(f"{'Found' if result[0].match else 'No match; the nearest is'} {Path(result[0].id).name}")
        draw_search_result(fax.image, result, collection).save(out, "PNG")
        print(f"Wrote {out}")
    raise Exit(int(result[0].id != original.id))


@app.command("compile", epilog="Example, in a Dockerfile: RUN qbli compile")
def precompile_kernels() -> None:
    """Compile the kernels of every method into the cache, so that no add or search waits for them."""
    compile_kernels()
    if error := get_unsaved_kernel_error():
        raise QbliError(f"the kernel cache is not writable ({error}); set NUMBA_CACHE_DIR") from error
    print_stderr("All kernels are cached")
