"""`compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from qbli_faiss.cli.options import JsonFlag
from qbli_faiss.cli.output import print_json, print_rows
from qbli_faiss.reporting.labels import format_differences
lazy from qbli_faiss.reporting.comparison_report import write_comparison_report
lazy from qbli_faiss.reporting.rendering import validate_report_path
lazy from qbli_faiss.search.pairwise import compare_loaded_images, load_compared_image

app = Typer()


@app.command(epilog="Example: qbli compare vase.jpg fax.tif --report comparison.html")
def compare(
    a: Annotated[str, Argument(metavar="A", help="The reference image.")],
    b: Annotated[str, Argument(metavar="B", help="The suspected copy.")],
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the aligned images as an .html file.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two images, without a collection."""
    if report:
        validate_report_path(report, (".html", ".htm"))
    images = load_compared_image(a, "a"), load_compared_image(b, "b")
    comparison = compare_loaded_images(*images)
    if as_json:
        print_json(comparison.to_json())
    else:
        row = comparison.verdict, f"{comparison.score:.3f}", format_differences(comparison.differences)
        print_rows(("verdict", "score", "differences"), [row])
    if report:
        write_comparison_report(report, *images, comparison)
