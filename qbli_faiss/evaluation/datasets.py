"""Labeled queries, simulated or read from an answer key, and the bundled sample images."""

import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from qbli_faiss.collection import Collection
from qbli_faiss.errors import SourceError
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.family_queries import MEMBER_COUNT, generate_family, simulate_family_queries
from qbli_faiss.evaluation.synthetic.pages import MAX_PICTURE_COUNT, MIN_PICTURE_COUNT, PAGE_RENDERERS
from qbli_faiss.ingest.originals import OriginalLoader
from qbli_faiss.models.entry import Item
from qbli_faiss.sources.tabular import read_table

# Public-domain and CC0 photographs. CREDITS.md in the directory lists their sources.
PHOTOGRAPH_DIRECTORY = Path(__file__).with_name("photographs")
ORIGINAL_SIZE = 1024  # Long side at which originals are loaded, in pixels. A fax resolves no more detail.
PAGE_ORIGINAL_SIZE = 512  # The same for a page with many pictures.
FAMILY_CLASS = "family"
_DEFAULT_CLASS = "queries"

type QueryImage = Image.Image | Path


@dataclass(frozen=True)
class LabeledQuery:
    """A query with its ground truth.

    Attributes:
        name: The path in the answer key, or the id of the degraded entry.
        kind: The class by which metrics are grouped.
        original_ids: The entries that should match; empty for a negative query.
        load_image: Returns the query, or None if the degraded image is blank.
    """

    name: str
    kind: str
    original_ids: tuple[str, ...]
    load_image: Callable[[], QueryImage | None]


def list_sample_images() -> list[Path]:
    """Return the paths of the bundled photographs, sorted by file name."""
    return sorted(PHOTOGRAPH_DIRECTORY.glob("*.jpg"))


def simulate_queries(
    collection: Collection, kinds: Sequence[str], sample_size: int, seed: int, load: OriginalLoader | None
) -> Iterator[LabeledQuery]:
    """Yield one query of each kind for up to `sample_size` random entries.

    Each query has its own generator, so its image depends on neither the other kinds nor the thread order.

    Raises:
        SourceError: No entry was added from an image.
    """
    entry_ids = _list_image_entries(collection)
    for index in np.random.default_rng(seed).permutation(len(entry_ids))[:sample_size].tolist():
        entry_id = entry_ids[index]
        load_original = _memoize_loader(partial(collection.original, entry_id, ORIGINAL_SIZE, load=load))
        for kind in kinds:
            entropy = (seed, index, zlib.crc32(kind.encode()))
            yield LabeledQuery(
                entry_id, kind, (entry_id,), partial(_degrade_original, load_original, kind, entropy)
            )


def simulate_page_queries(
    collection: Collection, kinds: Sequence[str], page_count: int, seed: int, load: OriginalLoader | None
) -> Iterator[LabeledQuery]:
    """Yield `page_count` pages of each kind in `PAGE_RENDERERS`, each with 12 to 60 random entries.

    Raises:
        SourceError: No entry was added from an image.
    """

    def render_page(kind: str, original_ids: Sequence[str], entropy: Sequence[int]) -> Image.Image:
        images = [
            collection.original(id, PAGE_ORIGINAL_SIZE, load=load).convert("RGB") for id in original_ids
        ]
        return PAGE_RENDERERS[kind](images, np.random.default_rng([*entropy, 1]))

    entry_ids = _list_image_entries(collection) if kinds else []
    for kind, index in product(kinds, range(page_count)):
        rng = np.random.default_rng(entropy := (seed, index, zlib.crc32(kind.encode())))
        count = min(len(entry_ids), int(rng.integers(MIN_PICTURE_COUNT, MAX_PICTURE_COUNT + 1)))
        original_ids = tuple(entry_ids[n] for n in rng.choice(len(entry_ids), count, replace=False))
        yield LabeledQuery(
            f"{kind} {index + 1}", kind, original_ids, partial(render_page, kind, original_ids, entropy)
        )


@contextmanager
def open_family_collection(
    collection: Collection, family_count: int, seed: int, load: OriginalLoader | None
) -> Iterator[tuple[Collection, list[LabeledQuery]]]:
    """Yield a temporary collection of families that are based on random entries, and queries of it."""
    entry_ids, settings, queries = _list_image_entries(collection), collection.settings, []
    entry_ids = [entry_ids[index] for index in np.random.default_rng(seed).permutation(len(entry_ids))]
    with (
        TemporaryDirectory() as directory,
        Collection.create(
            Path(directory, "families"),
            methods=settings.methods,
            drop_methods=(*settings.dropped_methods, *settings.missing_methods),
        ) as families,
    ):

        def iter_members() -> Iterator[Item]:
            for index, entry_id in enumerate(entry_ids[:family_count]):
                family = generate_family(
                    collection.preview(entry_id, PAGE_ORIGINAL_SIZE, load=load), index, seed
                )
                ids = [f"{family.kind} {index}.{number}" for number in range(MEMBER_COUNT)]
                yield from map(Item, ids, family.members, strict=False)
                for number, (_, member_index, image) in enumerate(
                    simulate_family_queries(family, index, seed)
                ):
                    path = Path(directory, f"{index}-{number}.png")
                    image.save(path, compress_level=1, dpi=image.info.get("dpi"))
                    original_ids = tuple(ids[member_index : member_index + 1])
                    kind = FAMILY_CLASS if original_ids else f"{FAMILY_CLASS}_absent"
                    queries.append(
                        LabeledQuery(f"{family.kind} {index}", kind, original_ids, partial(Path, path))
                    )

        families.add_many(iter_members())
        yield families, queries


def _list_image_entries(collection: Collection) -> list[str]:
    if not (entry_ids := [entry.id for entry in collection if entry.width]):
        raise SourceError(f"{collection.path}: contains no images to simulate queries from")
    return entry_ids


def _memoize_loader(load_image: Callable[[], Image.Image]) -> Callable[[], Image.Image]:
    """Decode a large original once for all its queries, even under concurrent calls."""
    lock, load_cached = threading.Lock(), cache(load_image)

    def load_under_lock() -> Image.Image:
        with lock:
            return load_cached()

    return load_under_lock


def _degrade_original(
    load_original: Callable[[], Image.Image], kind: str, entropy: Sequence[int]
) -> Image.Image | None:
    degraded = degrade(load_original(), kind, np.random.default_rng(entropy))
    return degraded.image if degraded else None


def read_answer_key(collection: Collection, path: Path) -> list[LabeledQuery]:
    """Read a table with the columns `query`, `original` and, optionally, `class`.

    `query` is a path relative to the table. `original` is an id, or a case-insensitive path suffix of the id
    or source of exactly one entry.

    Raises:
        SourceError: The table is invalid, a query is empty, or an original is unknown or ambiguous.
    """
    rows = list(read_table(path, required=["query", "original"], optional=["class"]))
    if not rows:
        raise SourceError(f"{path}: contains no queries")
    suffixes = {name for _, row in rows for name in _parse_original_names(row) if name not in collection}
    ids_by_suffix = _find_entries_by_suffix(collection, suffixes)
    queries = []
    for line_number, row in rows:
        location, original_ids = f"{path}, line {line_number}", list[str]()
        for name in _parse_original_names(row):
            entry_ids = ids_by_suffix.get(name, {name})
            if len(entry_ids) != 1:
                reason = f"matches {len(entry_ids)} entries" if entry_ids else "is not in the collection"
                raise SourceError(f"{location}: {name!r} {reason}. Leave `original` empty if there is none.")
            original_ids.extend(entry_ids)
        if not (query_path := str(row.get("query") or "").strip()):
            raise SourceError(f"{location}: the query is empty")
        kind = str(row.get("class") or _DEFAULT_CLASS).strip()
        load_image = partial(Path, path.parent, query_path.replace("\\", "/"))
        queries.append(LabeledQuery(query_path, kind, tuple(original_ids), load_image))
    return queries


def _find_entries_by_suffix(collection: Collection, suffixes: set[str]) -> dict[str, set[str]]:
    """Map each path suffix to the ids of the entries whose id or source ends with it."""
    suffixes_by_file_name = defaultdict(list)
    for suffix in suffixes:
        suffixes_by_file_name[PureWindowsPath(suffix).name.casefold()].append(suffix)
    ids_by_suffix: dict[str, set[str]] = {suffix: set() for suffix in suffixes}
    for entry in collection if suffixes else ():
        for path in filter(None, (entry.id, entry.source if entry.page == 1 else None)):
            for suffix in suffixes_by_file_name.get(path.rpartition("/")[2].casefold(), ()):
                normalized_suffix = "/" + PureWindowsPath(suffix).as_posix().casefold().lstrip("/")
                if f"/{path}".casefold().endswith(normalized_suffix):
                    ids_by_suffix[suffix].add(entry.id)
    return ids_by_suffix


def _parse_original_names(row: dict[str, object]) -> list[str]:
    value = row.get("original")
    parts = value if isinstance(value, list) else str("" if value is None else value).split("|")
    return [name for part in parts if (name := str(part).strip())]
