"""Partitioning of one candidate cluster into groups, each judged directly against its best copy."""

from collections.abc import Iterable, Sequence, Set
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from qbli_faiss.features.thumbnail import has_detail
from qbli_faiss.geometry.array_types import FloatArray, GrayscaleImage
from qbli_faiss.models.duplicates import DuplicateEntry
from qbli_faiss.models.entry import Entry
from qbli_faiss.models.results import Verdict
from qbli_faiss.opencv_threads import single_threaded_opencv
from qbli_faiss.search.deduplication.clusters import get_content_key
from qbli_faiss.search.deduplication.judging import Judgment, judge_pair
from qbli_faiss.search.deduplication.loading import FeatureLoader
from qbli_faiss.search.entry_alignment import EntryAligner
from qbli_faiss.search.layout_matching import score_layouts
from qbli_faiss.verification.comparison.differences import has_structure

MAX_COMPARED_BEST_COPIES = 5  # per entry, which keeps the comparison count linear in a large family
MAX_CACHED_FEATURES = 64  # about 0.2 MB each
MAX_CACHED_PAGES = 4  # decoded originals
MIN_WHITE_LEVEL, MAX_OPAQUE_WHITE_FRACTION = 252, 0.1  # less white leaves no space for a hidden drawing
MIN_FAMILY_SIZE = 3  # two distinct entries cannot be told from an original and its edit


class ClusterResult(NamedTuple):
    """The groups of a cluster, and the number of `possible` pairs that they omit."""

    groups: list[list[DuplicateEntry]]
    omitted_pair_count: int


class _Image(NamedTuple):
    """Byte-identical entries, which are judged once."""

    entries: list[Entry]
    rank: tuple[object, ...]
    layouts: FloatArray


@single_threaded_opencv
def group_cluster(entries: Iterable[Entry], loader: FeatureLoader, include: Set[Verdict]) -> ClusterResult:
    """Return the groups among `entries`. Members have the verdict `same`, or one in `include`."""
    identical_entries: dict[tuple[str, int], list[Entry]] = {}
    # Of identical files, one with metadata is the best, because deleting it would lose that.
    for entry in sorted(entries, key=lambda entry: not entry.metadata):
        identical_entries.setdefault(get_content_key(entry), []).append(entry)
    images, groups = [], []
    copy_lists = [
        part for copies in identical_entries.values() for part in _split_by_transparency(copies, loader)
    ]
    for copies in copy_lists:
        features = loader.load_features(copies[0]) if len(copy_lists) > 1 else None
        if features and has_structure(features):
            rank = has_detail(features.thumbnail), features.fidelity, copies[0].fingerprint.size or 0
            images.append(_Image(copies, rank, features.layouts))
        else:
            groups.append(_create_members(copies, Judgment(Verdict.SAME)))
    images.sort(key=lambda image: image.rank, reverse=True)
    result = _ClusterGrouper(images, loader).build_groups(include) if images else ClusterResult([], 0)
    groups = [group for group in groups + result.groups if len(group) > 1]
    return result._replace(groups=sorted(groups, key=lambda group: group[0].id))


def _split_by_transparency(copies: list[Entry], loader: FeatureLoader) -> list[list[Entry]]:
    """Split entries of one digest by their alpha channel, and isolate those whose alpha channel is unknown.

    Format 1 hashed a Pillow image after compositing it on white, so distinct white drawings share a digest.
    """
    if len(copies) == 1 or any(entry.source for entry in copies):
        return [copies]
    parts: dict[bytes | str, list[Entry]] = {}
    for entry in copies:
        key: bytes | str = b""
        if features := loader.load_features(entry):
            if features.alpha_layer:
                key = features.alpha_layer.alpha.tobytes()
            elif not has_detail(features.thumbnail):
                white_fraction = np.mean(features.color_image.luma >= MIN_WHITE_LEVEL)
                key = entry.id if white_fraction > MAX_OPAQUE_WHITE_FRACTION else key
        parts.setdefault(key, []).append(entry)
    return list(parts.values())


def _load_page(image: _Image, loader: FeatureLoader) -> GrayscaleImage | None:
    return next((page for page in map(loader.originals.load_page, image.entries) if page is not None), None)


def _create_members(entries: Iterable[Entry], judgment: Judgment) -> list[DuplicateEntry]:
    return [DuplicateEntry.from_entry(entry, judgment.verdict, judgment.differences) for entry in entries]


class _ClusterGrouper:
    """Refers to images by their index in a list that has the most detailed first."""

    def __init__(self, images: Sequence[_Image], loader: FeatureLoader) -> None:
        self._images = images
        self._layouts = np.concatenate([image.layouts for image in images])
        self._layout_owners = np.repeat(np.arange(len(images)), [len(image.layouts) for image in images])
        self._get_features = lru_cache(MAX_CACHED_FEATURES)(
            lambda index: loader.load_features(images[index].entries[0])
        )
        self._get_page = lru_cache(MAX_CACHED_PAGES)(lambda index: _load_page(images[index], loader))
        self._get_aligner = lru_cache(MAX_CACHED_FEATURES)(self._create_aligner)
        self._get_judgment = cache(self._judge_images)

    def build_groups(self, include: Set[Verdict]) -> ClusterResult:
        """Return a group for every image that is not a member of another, even if it has one entry."""
        best_copies = self._select_best_copies()
        groups = self._assign_copies(best_copies)
        omitted_pair_count = 0
        members = {
            index: _create_members(entries, Judgment(Verdict.SAME)) for index, entries in groups.items()
        }
        for leader, index, judgment in self._relate_best_copies(best_copies):
            if judgment.verdict in include:
                members[leader] += _create_members(members.pop(index), judgment)
            elif judgment.verdict is Verdict.POSSIBLE:
                omitted_pair_count += 1
        return ClusterResult(list(members.values()), omitted_pair_count)

    def _select_best_copies(self) -> list[int]:
        """Return the images that are not copies of a better one."""
        best_copies: dict[int, None] = {}  # an insertion-ordered set
        for index in range(len(self._images)):
            is_copy = is_replacement = False
            for best in self._find_nearest(index, best_copies):
                judgment = self._get_judgment(best, index)
                if judgment.is_member_better and self._is_copy(index, best):
                    del best_copies[best]
                    is_replacement = True
                elif is_copy := judgment.verdict is Verdict.SAME:
                    break
            if is_replacement or not is_copy:
                best_copies[index] = None
        return list(best_copies)

    def _assign_copies(self, best_copies: Sequence[int]) -> dict[int, list[Entry]]:
        """Return the entries by best copy. An image that fits none or several has a group of its own."""
        groups = {index: list(self._images[index].entries) for index in best_copies}
        for index, image in enumerate(self._images):
            if index not in groups:
                fits = [best for best in self._find_nearest(index, best_copies) if self._is_copy(best, index)]
                groups.setdefault(fits[0] if len(fits) == 1 else index, []).extend(image.entries)
        return groups

    def _relate_best_copies(self, best_copies: Sequence[int]) -> list[tuple[int, int, Judgment]]:
        """Return (leader, index, judgment) for each best copy that resembles an earlier one, its leader."""
        distinct: list[int] = []
        families: dict[int, list[int]] = {}
        relations = []
        for index in best_copies:
            if (leader := self._find_leader(index, distinct, Verdict.POSSIBLE)) is not None:
                relations.append((leader, index, self._get_judgment(leader, index)))
                continue
            distinct.append(index)
            if (leader := self._find_leader(index, families, Verdict.EDITED)) is None:
                families[index] = []
            else:
                families[leader].append(index)
        for leader, relatives in families.items():
            verdict = Verdict.VARIANT if 1 + len(relatives) >= MIN_FAMILY_SIZE else Verdict.EDITED
            relations += [
                (leader, index, self._get_judgment(leader, index)._replace(verdict=verdict))
                for index in relatives
            ]
        return relations

    def _find_leader(self, index: int, leaders: Iterable[int], verdict: Verdict) -> int | None:
        nearest = self._find_nearest(index, leaders)
        return next((other for other in nearest if self._get_judgment(other, index).verdict is verdict), None)

    def _find_nearest(self, index: int, others: Iterable[int]) -> list[int]:
        """Return at most `MAX_COMPARED_BEST_COPIES` of `others`, those with the most similar layouts."""
        others = list(others)
        if len(others) <= MAX_COMPARED_BEST_COPIES or not (aligner := self._get_aligner(index)):
            return others[:MAX_COMPARED_BEST_COPIES]
        is_selected = np.isin(self._layout_owners, others)
        order = np.argsort(-score_layouts(self._layouts[is_selected], aligner.probes), kind="stable")
        owners = self._layout_owners[is_selected][order].tolist()
        return list(dict.fromkeys(owners))[:MAX_COMPARED_BEST_COPIES]

    def _is_copy(self, best: int, member: int) -> bool:
        return self._get_judgment(best, member).verdict is Verdict.SAME

    def _create_aligner(self, index: int) -> EntryAligner | None:
        features = self._get_features(index)
        return EntryAligner(features, len(self._images)) if features else None

    def _judge_images(self, best: int, member: int) -> Judgment:
        features, aligner = self._get_features(best), self._get_aligner(member)
        if not (features and aligner):
            return Judgment(Verdict.DIFFERENT)
        return judge_pair(features, aligner, map(self._get_page, (best, member)))
