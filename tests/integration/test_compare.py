"""`compare_images`, `qbli compare` and `POST /compare`."""

import io
import json

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageDraw, ImageOps
from support.images import encode_image, make_test_image

from qbli_faiss import Difference, ImageComparison, ImageError, Verdict, compare_images
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.imaging import decode
from qbli_faiss.reporting.aligned_pair import render_aligned_pair
from qbli_faiss.search import pairwise
from qbli_faiss.service import create_app

SIZE = (600, 440)


def make_image(seed=0):
    return make_test_image(seed, SIZE)


def add_sticker(image):
    """Draw a striped box whose center is at (0.7, 0.3)."""
    image = image.copy()
    draw = ImageDraw.Draw(image)
    for index, x in enumerate(range(360, 480, 12)):
        draw.rectangle((x, 88, x + 11, 176), "black" if index % 2 else "white")
    return image


def paste_on_page(image):
    """Rotate `image` by 90 degrees, and paste it at (100, 200) on a page of 800 x 1000 pixels."""
    page = Image.new("RGB", (800, 1000), "white")
    page.paste(image.transpose(Image.Transpose.ROTATE_90), (100, 200))
    return page


def get_center(difference):
    return np.reshape(difference.region, (2, 2)).mean(0)


def test_resized_copy_is_same_with_corners_in_pixels_of_b():
    result = compare_images(make_image(), encode_image(make_image().resize((300, 220)), "JPEG"))
    assert (result.verdict, result.match, result.differences, result.orientation) == ("same", True, (), 1)
    np.testing.assert_allclose(result.corners, [(0, 0), (300, 0), (300, 220), (0, 220)], atol=3)


def test_edit_has_difference_in_coordinates_of_a():
    result = compare_images(make_image(), paste_on_page(add_sticker(make_image())))
    assert (result.verdict, result.orientation) == ("edited", 6)
    np.testing.assert_allclose(get_center(result.differences[0]), (0.7, 0.3), atol=0.06)


def test_fax_page_is_same_in_both_argument_orders():
    fax = degrade(make_image(), "page", np.random.default_rng(0)).image
    assert [compare_images(make_image(), fax).verdict, compare_images(fax, make_image()).verdict] == [
        "same"
    ] * 2


@pytest.mark.parametrize("is_forward_search_disabled", [False, True])
def test_page_as_a_gives_coordinates_of_its_embedded_picture(monkeypatch, is_forward_search_disabled):
    search_reference = pairwise._search_reference

    def search_in_reverse_only(reference, query):
        is_forward = reference.name.startswith("image a")
        return ImageComparison(Verdict.DIFFERENT, 0) if is_forward else search_reference(reference, query)

    if is_forward_search_disabled:
        monkeypatch.setattr(pairwise, "_search_reference", search_in_reverse_only)
    page = paste_on_page(make_image())
    result = compare_images(page, add_sticker(make_image()))
    assert (result.verdict, result.orientation) == ("edited", 8)
    np.testing.assert_allclose(result.region, (100 / 800, 0.2, 540 / 800, 0.8), atol=0.01)
    np.testing.assert_allclose(result.corners, [(600, 0), (600, 440), (0, 440), (0, 0)], atol=6)
    np.testing.assert_allclose(get_center(result.differences[0]), (232 / 800, 0.38), atol=0.05)


@pytest.mark.parametrize("seed", range(1, 5))
def test_unrelated_images_are_different_without_geometry(seed):
    result = compare_images(make_image(), make_image(seed))
    assert (result.verdict, result.match, result.corners) == ("different", False, None) and result.score < 0.5


def test_blank_image_is_same_only_as_identical_image():
    white, gradient = Image.new("RGB", (60, 40), "white"), Image.linear_gradient("L")
    for image in (white, gradient, Image.new("L", (1, 1))):
        result = compare_images(image, io.BytesIO(encode_image(image)))
        assert (result.verdict, result.score, result.corners[2]) == ("same", 1, image.size)
    for a, b in [(white, Image.new("RGB", (60, 40), "red")), (white, make_image()), (make_image(), white)]:
        assert compare_images(a, b) == ImageComparison(Verdict.DIFFERENT, 0)
    assert not compare_images(gradient, gradient.resize((200, 300))).match


def test_error_names_unreadable_image(tmp_path):
    with pytest.raises(ImageError, match=r"^image a \(<bytes>\): "):
        compare_images(b"junk", b"junk")
    with pytest.raises(ImageError, match=r"^image b \(.*missing.png\): No such file"):
        compare_images(make_image(), tmp_path / "missing.png")


def test_aligned_pair_warps_copy_and_outlines_differences():
    original, difference = make_image(), Difference("content", (0.5, 0.25, 0.75, 0.5))
    copy = next(decode(ImageOps.invert(paste_on_page(original)), side=800, colour=True))
    corners = (100, 800), (100, 500), (540, 500), (540, 800)
    match = ImageComparison(Verdict.EDITED, 1, corners, (difference,), (0, 0, 0.5, 1), 6, True)
    marked_original, aligned_copy = render_aligned_pair(original, copy, match)
    assert np.abs(np.asarray(marked_original, int) - np.asarray(aligned_copy)).mean() < 0.5
    assert aligned_copy.getpixel((300, 160)) == (0xE1, 0x1D, 0x48)


def test_command_prints_verdict_and_writes_report(qbli, tmp_path):
    make_image().save(tmp_path / "<b>.png")
    add_sticker(make_image()).save(tmp_path / "copy.png")
    result = json.loads(qbli("compare", "<b>.png", "copy.png", "--json", "--report", "out.html").stdout)
    assert (result["verdict"], result["match"]) == ("edited", True)
    html = (tmp_path / "out.html").read_text()
    assert html.count('src="data:') == 4 and "&lt;b&gt;.png" in html and "<td>content</td>" in html
    assert qbli("compare", "copy.png", "copy.png").stdout == "same\t1.000\t\n"
    assert "image b (missing.png)" in qbli("compare", "copy.png", "missing.png", status=1).stderr
    assert not qbli("compare", "copy.png", "copy.png", "--report", "out.csv", status=2).stdout


def test_route_returns_library_result_and_names_invalid_upload(collection):
    client = TestClient(create_app(collection))
    a, b = encode_image(make_image()), encode_image(add_sticker(make_image()))
    body = client.post("/compare", files={"a": ("a.png", a), "b": ("b.png", b)}).json()
    assert body == json.loads(json.dumps(compare_images(a, b).to_json())) and body["verdict"] == "edited"
    response = client.post("/compare", files={"a": ("a.png", a), "b": ("broken.tif", b"junk")})
    assert response.status_code == 422 and response.json()["error"].startswith("image b (broken.tif): ")
    assert client.post("/compare", files={"a": ("a.png", a)}).json() == {"error": "b: Field required"}
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["CompareResponse"]["properties"].keys() == body.keys()
    assert schemas["Verdict"]["enum"] == ["same", "edited", "variant", "possible", "different"]
    assert {"verdict", "differences"} <= schemas["Hit"]["properties"].keys()
    assert "ambiguous" in schemas["SeenPicture"]["properties"]
