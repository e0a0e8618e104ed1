"""Simulated queries for a generated family: a copy of an indexed member, and one of an absent sibling."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.synthetic.families import COLOR_FAMILIES, FAMILIES, make_family

MEMBER_COUNT = 4  # indexed; one more is generated as the absent sibling
FAMILY_DEGRADATIONS = ("recompressed", "fax", "snapshot")
MIN_VISIBLE_DIFFERENCE = 24  # levels between two members' copies, after a blur of 1% of their size


class Family(NamedTuple):
    """A kind of `FAMILIES`, and `MEMBER_COUNT` members followed by the absent one."""

    kind: str
    members: list[Image.Image]


class FamilyQuery(NamedTuple):
    """A copy of one member. `member_index` is `MEMBER_COUNT` for the absent one."""

    degradation: str
    member_index: int
    image: Image.Image


def generate_family(photo: Image.Image, family_index: int, seed: int) -> Family:
    """Return a family based on `photo`. Consecutive indexes cycle through the kinds."""
    kind = list(FAMILIES)[family_index % len(FAMILIES)]
    family_seed = seed * 1_000_003 + family_index
    return Family(kind, make_family(kind, photo.convert("RGB"), family_seed, MEMBER_COUNT + 1))


def simulate_family_queries(family: Family, family_index: int, seed: int) -> list[FamilyQuery]:
    """Return the copies that still show what distinguishes their member from the indexed others."""
    queries, present_index = [], family_index // len(FAMILIES) % MEMBER_COUNT
    for kind in FAMILY_DEGRADATIONS:
        # One seed for all members leaves their own differences as the only ones between the copies.
        results = (
            degrade(image, kind, np.random.default_rng([seed, family_index])) for image in family.members
        )
        copies = [result.image for result in results if result]
        if len(copies) <= MEMBER_COUNT or (kind == "fax" and family.kind in COLOR_FAMILIES):
            continue
        for index in (present_index, MEMBER_COUNT):
            others = (copy for other, copy in enumerate(copies[:MEMBER_COUNT]) if other != index)
            if kind == "recompressed" or all(_is_visibly_different(copies[index], copy) for copy in others):
                queries.append(FamilyQuery(kind, index, copies[index]))
    return queries


def _is_visibly_different(*images: Image.Image) -> bool:
    first, second = (
        np.asarray(i.convert("RGB").resize((200, 200), Image.Resampling.BOX), np.float32) for i in images
    )
    return bool(cv2.GaussianBlur(np.abs(first - second), (0, 0), 2).max() > MIN_VISIBLE_DIFFERENCE)
