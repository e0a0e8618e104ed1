"""Measure how long the review page blocks with a queue of 200 files, and a report of 2,000 queries."""

import shutil
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect, sync_playwright

from qbli_faiss import Collection
from qbli_faiss.reporting.search_report import open_search_report
from tools.arguments import create_parser
from tools.benchmarks.local_server import run_server
from tools.benchmarks.measurement import Targets, measure_seconds
from tools.benchmarks.query_sets import list_image_paths

QUEUE_LENGTH, REPORT_LENGTH, MAX_BLOCKING_MS = 200, 2000, 200
# The longest interval between two frames is what a person notices.
MONITOR_SCRIPT = """() => {
    window.maxFrameMs = 0;
    const recordFrame = (previous) => requestAnimationFrame(() => {
        maxFrameMs = Math.max(maxFrameMs, performance.now() - previous);
        recordFrame(performance.now());
    });
    recordFrame(performance.now());
}"""


def _check_queue(page, url, query_paths, targets):
    page.goto(url)
    page.evaluate(MONITOR_SCRIPT)
    start = time.perf_counter()
    page.set_input_files("#file", query_paths)
    while page.locator("#download-html").is_disabled():
        page.click("#next-file")
        page.wait_for_timeout(300)
    print(page.inner_text("#queue-summary"), f"in {time.perf_counter() - start:.1f} s")
    with page.expect_download(timeout=0):
        page.click("#download-html")
    targets.check_maximum("queue: longest frame, ms", page.evaluate("maxFrameMs"), MAX_BLOCKING_MS)


def _check_report(page, collection, query_paths, report_path, targets):
    outcomes = zip(query_paths, collection.search_many(query_paths), strict=True)
    with open_search_report(report_path, collection) as report:
        for path, outcome in islice(cycle(outcomes), REPORT_LENGTH):
            report.add(str(path), outcome)
    seconds = measure_seconds(page.goto, report_path.as_uri())
    print(f"the report of {report_path.stat().st_size / 1e6:.0f} MB loads in {seconds:.1f} s")
    expect(page.locator("section")).to_have_count(REPORT_LENGTH)
    page.evaluate(MONITOR_SCRIPT)
    for key in ("PageDown", "End", "PageUp", "Home") * 3:
        page.keyboard.press(key)
        page.wait_for_timeout(300)
    targets.check_maximum("report: longest frame, ms", page.evaluate("maxFrameMs"), MAX_BLOCKING_MS)


def main():
    """Run the benchmark."""
    parser = create_parser(__doc__)
    parser.add_argument("collection_path", type=Path)
    parser.add_argument("query_directory", type=Path)
    args, targets = parser.parse_args(), Targets()
    paths = list_image_paths(args.query_directory)
    paths = paths[:: len(paths) // QUEUE_LENGTH or 1][:QUEUE_LENGTH]
    with TemporaryDirectory() as directory, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with run_server(args.collection_path) as (url, _):
            _check_queue(page, url, paths, targets)
        collection = Collection.open(args.collection_path, readonly=True)
        _check_report(page, collection, paths, Path(directory, "report.html"), targets)
    targets.exit_process()


if __name__ == "__main__":
    main()
