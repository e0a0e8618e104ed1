"""Load labeled queries from a truth.csv, and build the collection that they are searched in."""

import csv
import json
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from qbli_faiss import Collection, Item
from qbli_faiss.sources.base import SourceFile
from qbli_faiss.sources.files import list_files
from tools.arguments import add_image_directories_option

DEGRADED_KINDS = (
    "fax",
    "halftone",
    "page",
    "letter",
    "tiny32",
    "tiny64",
    "jpeg",
    "framed",
    "nested",
    "crop",
    "lost_margins",
    "turned",
    "photo",
)
EDITED_KINDS = (
    "part",
    "small_part",
    "faxed_part",
    "covered",
    "covered_part",
    "rotated",
    "pasted",
    "compound",
)


def list_image_paths(*directories):
    """Return the absolute paths of the image files below `directories`."""
    files = (file for directory in directories for file in list_files(directory))
    return [Path(file.path) for file in files if isinstance(file, SourceFile)]


@dataclass(frozen=True)
class Query:
    """A query file and its ground truth.

    Attributes:
        path: The query file.
        class_name: The degradation class or test case.
        original_ids: The ids of the indexed originals; empty for a negative query.
        outlines: The corners of each original in the query, in pixels; empty if unknown.
        source_paths: The images that the query was generated from, indexed or not.
    """

    path: Path
    class_name: str
    original_ids: tuple[str, ...]
    outlines: list
    source_paths: list[Path]


class QuerySet:
    """The output of `generate_queries`, or any directory with a truth.csv of query, class and original.

    Attributes:
        name: The name of the collection's directory.
        all_images: Id to path, for every image in the image directories.
        indexed_images: The same without the withheld images, plus the staged originals.
        queries: One `Query` for each row of truth.csv.
    """

    def __init__(self, directory, image_directories, name=None):
        self.name = name or directory.name
        self.all_images = {
            path.relative_to(root.absolute()).as_posix(): path
            for root in image_directories
            for path in list_image_paths(root)
        }
        self.indexed_images = dict(self.all_images)
        if (directory / "withheld.txt").exists():
            for entry_id in (directory / "withheld.txt").read_text().splitlines():
                del self.indexed_images[entry_id]
            self.indexed_images |= {path.name: path for path in list_image_paths(directory / "staged")}
            directory = directory / "queries"
        ids_by_name = {Path(entry_id).name: entry_id for entry_id in self.indexed_images}
        ids_by_name |= {entry_id: entry_id for entry_id in self.indexed_images}
        with (directory / "truth.csv").open(newline="") as file:
            self.queries = [self._parse_row(row, directory, ids_by_name) for row in csv.DictReader(file)]

    def build_collection(self, parent_directory, **settings):
        """Index `indexed_images` in `parent_directory / name`, and return the compacted collection."""
        collection = Collection.create(Path(parent_directory) / self.name, exist_ok=True, **settings)
        report = collection.add_many(Item(entry_id, path) for entry_id, path in self.indexed_images.items())
        assert not report.failures, report.failures
        if report.added:
            collection.rebuild()
        return collection

    def _parse_row(self, row, directory, ids_by_name):
        original_ids = tuple(ids_by_name[name] for name in row["original"].split("|") if name)
        source_paths = [self.indexed_images[entry_id] for entry_id in original_ids]
        if not source_paths and "made from" in row:
            source_paths = [self.all_images[row["made from"]]]
        outlines = json.loads(row.get("outlines", "[]"))
        return Query(directory / row["query"], row["class"], original_ids, outlines, source_paths)


def add_query_options(parser):
    """Add the options that `group_queries` reads."""
    add_image_directories_option(parser)
    parser.add_argument("--queries", type=Path, required=True, help="the output of generate_queries")
    parser.add_argument(
        "--photos", type=Path, nargs="*", default=[], help="real queries; the half not trained on is used"
    )


def group_queries(query_set, args):
    """Return the queries of `query_set` and `args.photos` by group: degraded, edited, absent and real."""
    groups = defaultdict(list)
    for query in query_set.queries:
        group = "edited" if query.class_name in EDITED_KINDS else "degraded"
        groups[group if query.original_ids else "absent"].append(query)
    for path in args.photos:
        groups["real"] += [q for q in QuerySet(path, args.image_directories).queries[1::2] if q.original_ids]
    return dict(groups)


_mapped_function = None


def _call_mapped_function(item):
    return _mapped_function(item)


def map_in_processes(function, items):
    """Map in forked processes, so that `function` may be a closure and CPU time is per process."""
    global _mapped_function
    _mapped_function = function
    for item in items[:: len(items) // 20 + 1]:
        function(item)  # Loads the kernels once, before the fork.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as executor:
        return list(executor.map(_call_mapped_function, items, chunksize=16))
