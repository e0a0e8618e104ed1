"""Take the screenshot of the review page in the README, docs/page.png."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.datasets import list_sample_images
from qbli_faiss.evaluation.synthetic.documents import render_letter
from qbli_faiss.evaluation.synthetic.edits import add_caption
from tools.arguments import create_parser
from tools.benchmarks.local_server import run_server

# From qbli_faiss/evaluation/photographs/CREDITS.md.
CREDITS = {
    "astronaut": {"title": "Eileen Collins", "credit": "NASA, public domain"},
    "coffee": {"title": "Coffee cup", "credit": "Rachel Michetti, CC0"},
    "chelsea": {"title": "Chelsea the cat", "credit": "Stefan van der Walt, CC0"},
    "rocket": {"title": "Launch of DSCOVR", "credit": "SpaceX, public domain"},
}


def main():
    """Search for a simulated fax in a browser, and save the screenshot."""
    parser = create_parser(__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("width", type=int, nargs="?", default=1200, help="viewport width in pixels")
    args = parser.parse_args()
    paths = {path.stem: path for path in list_sample_images() if path.stem in CREDITS}
    with TemporaryDirectory() as directory, Collection.create(Path(directory) / "collection") as collection:
        collection.add_many(Item(path.name, path, CREDITS[name]) for name, path in paths.items())
        fax, _ = render_letter([Image.open(paths["astronaut"])], np.random.default_rng(11))
        fax.save(fax_path := Path(directory) / "simulated-fax.tif", compression="group4", dpi=fax.info["dpi"])
        other_paths = [Path(directory, "captioned.jpg"), Path(directory, "unknown.jpg")]
        add_caption(Image.open(paths["coffee"]), np.random.default_rng(1)).save(other_paths[0])
        shutil.copy(next(path for path in list_sample_images() if path.stem not in CREDITS), other_paths[1])
        with run_server(collection.path) as (url, _), sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": args.width, "height": 720})
            page.goto(url)
            page.set_input_files("#file", [fax_path, *other_paths])
            expect(page.locator("#download-csv")).to_be_enabled()
            expect(page.locator(".preview img[src^='blob:']")).to_have_count(1)
            page.screenshot(path=args.output_path)


if __name__ == "__main__":
    main()
