import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw
from support.images import make_test_image
from support.transparency import make_drawing

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.degradations import degrade

ENTRY_COUNT = 20


def render_drawing(seed):
    return Image.alpha_composite(Image.new("RGBA", (400, 300), "ivory"), make_drawing(seed, "navy")).convert(
        "RGB"
    )


@pytest.fixture(scope="module")
def drawings(tmp_path_factory):
    with Collection.create(tmp_path_factory.mktemp("drawings")) as drawings:
        drawings.add_many(Item(seed, render_drawing(seed)) for seed in range(ENTRY_COUNT))
        yield drawings


def test_drawing_that_shares_one_shape_does_not_match(drawings):
    results = drawings.search_many(map(render_drawing, range(ENTRY_COUNT, ENTRY_COUNT + 60)))
    assert sum(result[0].match for result in results) <= 1


@pytest.mark.parametrize(
    "kind", ["fax", "page", "snapshot", "part", "marked", "rotated", "negative", "tiny32"]
)
def test_copy_of_drawing_matches(drawings, kind):
    rng = np.random.default_rng(0)
    copies = {
        str(seed): copy for seed in range(ENTRY_COUNT) if (copy := degrade(render_drawing(seed), kind, rng))
    }
    hits = {entry_id: drawings.search(copy.image)[0] for entry_id, copy in copies.items()}
    assert sum(hit.id == entry_id and hit.match for entry_id, hit in hits.items()) >= 0.85 * len(hits) > 10


@pytest.mark.parametrize("corner_count", [3, 5])
def test_solid_logo_does_not_match_silhouette(collection, corner_count):
    silhouette = Image.new("L", (300, 300), 255)
    ImageDraw.Draw(silhouette).regular_polygon((150, 150, 140), corner_count, fill=0)
    collection.add(
        ImageChops.screen(
            silhouette, make_test_image(1).convert("L").resize((300, 300)).point(lambda level: level // 3)
        )
    )
    page = Image.new("L", (1240, 1754), 255)
    page.paste(silhouette.resize((170, 170)), (900, 100))
    assert not collection.search(page)[0].match


def test_small_drawing_with_a_solid_center_is_not_a_logo(collection):
    drawing = Image.new("L", (300, 300), 225)
    draw = ImageDraw.Draw(drawing)
    draw.ellipse((120, 125, 185, 170), 0)
    for line in ((170, 0, 230, 299), (30, 200, 260, 240), (100, 40, 40, 160), (100, 40, 160, 260)):
        draw.line(line, 140, 2)
    collection.add(drawing, "drawing")
    page = Image.new("L", (1240, 1754), 255)
    page.paste(drawing.resize((230, 230)), (800, 200))
    assert collection.search(page)[0].match
