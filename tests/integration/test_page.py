"""The review page and the HTML report in Chromium, against a real service."""

import csv
import re
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from support.browser import (
    accept_failed_requests,
    check_state,
    correlate_screenshot,
    download_text,
    open_page,
    press_button,
    upload_files,
)
from support.commands import invoke_command
from support.images import encode_image, encode_multipage_tiff, make_test_image
from support.servers import require_program, serve_in_thread

from qbli_faiss import Collection, Item
from qbli_faiss.evaluation.degradations import degrade
from qbli_faiss.evaluation.synthetic import edits, transforms
from qbli_faiss.evaluation.synthetic.families import make_family
from qbli_faiss.service import create_app, routes

UNSAFE_TEXT = "=1+1<img src=x onerror=alert(1)>"
VIEWPORTS = {"desktop": (1280, 800, "light"), "phone": (375, 700, "dark")}
COLORWAYS = make_family("colorway", make_test_image(30), 1)
STAMPS = make_family("stamp", make_test_image(31), 2)
GRADIENT = Image.radial_gradient("L")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def museum(tmp_path_factory):
    directory = tmp_path_factory.mktemp("museum")
    make_test_image(3).save(directory / "jug.png")
    framed_image = transforms.add_frames(make_test_image(20), np.random.default_rng(0), 2)[0]
    with Collection.create(directory / "collection") as collection:
        collection.add(directory / "jug.png", metadata={"year": 1901})
        collection.add_many(
            [
                Item(
                    "vases/Ō 1", framed_image, {"title": UNSAFE_TEXT, "year": 1760, UNSAFE_TEXT: UNSAFE_TEXT}
                ),
                Item("gradient", GRADIENT),
                *(Item(f"colorway {n}", image) for n, image in enumerate(COLORWAYS)),
                *(Item(f"stamp {n}", image) for n, image in enumerate(STAMPS[:3])),
                *(
                    Item(f"copy {n}", make_test_image(4).resize((300 - n, 220 - n)), {"set": "a"})
                    for n in range(13)
                ),
                Item(UNSAFE_TEXT, make_test_image(5), {"set": "b"}),
                Item("small", make_test_image(5).resize((200, 147)), {"set": "b"}),
                Item("captioned", add_caption(make_test_image(5)), {"set": "b"}),
            ]
        )
        yield collection


@pytest.fixture(scope="module")
def url(museum):
    with serve_in_thread(create_app(museum)) as url:
        yield url


@pytest.fixture(params=VIEWPORTS)
def page(request, browser):
    width, height, color_scheme = VIEWPORTS[request.param]
    with open_page(browser, width, height, color_scheme) as page:
        yield page


def add_caption(image):
    return edits.add_caption(image, np.random.default_rng(1))


def make_sheet(*seeds):
    sheet = Image.new("RGB", (800, 400), "white")
    for index, seed in enumerate(seeds):
        sheet.paste(make_test_image(seed), (60 + 380 * index, 90))
    return sheet


def test_queue_shows_each_status_and_downloads_reports(page, url):
    fax = degrade(make_test_image(20), "page", np.random.default_rng(1)).image
    cases = {
        "found.tif": (encode_image(fax, "TIFF", compression="group4", dpi=fax.info["dpi"]), "^Found$", 1),
        "edited.png": (add_caption(make_test_image(3)), "edited copy", 1),
        "ambiguous.png": (COLORWAYS[0].convert("L"), "^Ambiguous", 4),
        "variant.png": (STAMPS[3], "^A variant", 3),
        "possible.png": (GRADIENT, "^Possible", 1),
        "sheet.png": (make_sheet(3, 98), "^Found 1 of 2 pictures", 1),
        f"{UNSAFE_TEXT}.png": (make_test_image(99), "^Not found$", 0),
        "broken.tif": (b"junk", "could not be searched", 0),
    }
    page.goto(url)
    check_state(page, "start")

    upload_files(page, {name: content for name, (content, _, _) in cases.items()})

    expect(page.locator("#queue-summary")).to_have_text(
        "8 files: 1 found, 1 edited copy, 1 ambiguous, 1 variant, 1 possible, "
        "1 partly found, 1 not found, 1 failed"
    )
    expect(page.locator("#pages h4")).to_have_text(UNSAFE_TEXT)
    for number, (name, (_, heading, card_count)) in enumerate(cases.items()):
        expect(page.locator("#queue [aria-current] span")).to_have_text(name)
        expect(page.locator("#status")).to_have_text(re.compile(heading))
        expect(page.locator("#pages .card")).to_have_count(card_count)
        check_state(page, f"status-{number}")
        press_button(page, "Next file")
    press_button(page, "Previous file")
    expect(page.locator(".notice")).to_contain_text("broken.tif: ")
    press_button(page, "edited.png")
    expect(page.locator("#pages h4")).to_have_text("jug.png")
    expect(page.locator("#pages .difference").first).to_be_visible()

    rows = list(csv.DictReader(download_text(page, "Download CSV").splitlines()))
    assert {(row["query"], row["status"]) for row in rows} >= {
        ("sheet.png", "found"),
        ("sheet.png", "not found"),
        (f"'{UNSAFE_TEXT}.png", "not found"),
        ("broken.tif", "unreadable"),
    }
    assert rows[0]["title"] == rows[0][f"'{UNSAFE_TEXT}"] == f"'{UNSAFE_TEXT}"
    report = download_text(page, "Download HTML")
    press_button(page, "Clear queue")
    expect(page.locator("#workspace")).to_be_hidden()
    page.goto("about:blank")
    page.set_content(report)
    expect(page.locator("main > p").first).to_contain_text("8 queries: 2 found")
    expect(page.get_by_alt_text("Page 1 of the query")).to_have_count(7)
    expect(page.locator("dd").first).to_have_text(UNSAFE_TEXT)
    check_state(page, "report")
    accept_failed_requests(page)


def test_inspector_aligns_zooms_blends_and_steps_through_a_family(page, url):
    page.goto(url)
    upload_files(
        page, {"turned.png": make_test_image(3).transpose(Image.Transpose.TRANSVERSE), "stamp.png": STAMPS[3]}
    )
    press_button(page, "Inspect")
    viewports, stages = page.locator("#viewports"), page.locator(".stage")
    expect(viewports).to_have_attribute("aria-busy", "false")
    expect(viewports).to_be_focused()
    assert correlate_screenshot(stages.last, make_test_image(3)) > 0.95

    def get_offsets():
        boxes = zip(stages.all(), page.locator(".viewport").all(), strict=True)
        return [round(stage.bounding_box()["x"] - viewport.bounding_box()["x"]) for stage, viewport in boxes]

    offsets = [get_offsets()]
    for action in (
        lambda: page.keyboard.type("++"),
        lambda: page.keyboard.press("ArrowRight"),
        lambda: page.locator(".viewport").first.drag_to(
            page.locator(".viewport").first, target_position={"x": 120, "y": 50}
        ),
        lambda: page.locator(".viewport").last.dispatch_event("wheel", {"deltaY": -100}),
        lambda: press_button(page, "Fit"),
    ):
        action()
        offsets.append(get_offsets())
        assert offsets[-1][0] == offsets[-1][1] != offsets[-2][0]
    assert offsets[-1] == offsets[0]

    page.get_by_label("Side by side").press("ArrowRight")
    slider = page.get_by_label("Opacity")
    box = slider.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.mouse.down()
    for fraction in (0, 0.7, 1):
        page.mouse.move(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2)
        assert slider.bounding_box() == box
    page.mouse.up()
    expect(page.locator(".overlay")).to_have_css("opacity", "1")
    assert correlate_screenshot(stages.first, make_test_image(3)) > 0.95
    slider.fill("50")
    check_state(page, "inspector-blend")
    page.get_by_label("Side by side").check()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Inspect")).to_be_focused()

    press_button(page, "stamp.png")
    expect(page.locator("#pages .card")).to_have_count(3)
    press_button(page, "Inspect")
    press_button(page, "Previous entry")
    expect(page.locator("#inspector-title")).to_contain_text("3 of 3: stamp")
    expect(page.locator("#copy .difference").first).to_be_visible()
    check_state(page, "inspector-pair")
    page.get_by_label("Mark differences").press("Space")
    expect(page.locator("#copy .difference").first).to_be_hidden()
    press_button(page, "Close")


def test_filter_is_shown_and_an_empty_one_is_not_a_miss(page, url):
    page.goto(url)
    upload_files(page, {"jug.png": make_test_image(3)})
    status, filter_status = page.locator("#status"), page.locator("#filter-status")
    page.locator("summary").press("Enter")
    press_button(page, "Add a condition")
    expect(page.get_by_label("Field")).to_be_focused()
    page.get_by_label("Field").select_option("year")
    for operator, value, expected_filter, expected_status in (
        ("is", "1901", "year is 1901. 1 entry passes.", "Found"),
        (
            "is at least",
            "2000",
            "year is at least 2000. No entry passes.",
            "Not searched: no entry passes the filter",
        ),
        (
            "is at most",
            "1800",
            "year is at most 1800. 1 entry passes.",
            "Not found among the entries that pass the filter",
        ),
    ):
        page.get_by_label("Test").select_option(operator)
        page.get_by_label("Value", exact=True).fill(value)
        page.keyboard.press("Enter")
        expect(filter_status).to_have_text(expected_filter)
        expect(status).to_have_text(expected_status)
        check_state(page, f"filter-{value}")
    assert "passes 1 of 26 entries" in download_text(page, "Download CSV")
    press_button(page, "Remove condition")
    page.get_by_label("Words").fill("1901")
    page.keyboard.press("Enter")
    expect(filter_status).to_have_text("words “1901”. 1 entry passes.")
    press_button(page, "Clear filter")
    expect(filter_status).to_have_text("none")


def test_entry_can_be_copied_linked_and_downloaded(page, url):
    page.goto(url)
    upload_files(page, {"vase.png": make_test_image(20)})
    press_button(page, "Copy id")
    expect(page.locator("#announcement")).to_have_text("Copied the id.")
    assert page.evaluate("navigator.clipboard.readText()") == "vases/Ō 1"
    page.get_by_role("link", name="Link to entry").press("Enter")
    page.reload()
    expect(page.locator("#entry dd").first).to_have_text("vases/Ō 1")
    with page.expect_download() as download:
        press_button(page, "Download preview")
    assert Image.open(download.value.path()).format == "JPEG"
    check_state(page, "entry")


def test_each_limit_has_a_notice(page, museum, url, monkeypatch):
    monkeypatch.setattr(routes, "MAX_RENDERED_PAGES", 1)
    page.goto(url)
    content = list(encode_multipage_tiff(make_test_image(3), make_test_image(4)))
    page.evaluate(
        """content => {
            const dataTransfer = new DataTransfer();
            const parts = [new Uint8Array(content)];
            for (const name of ["a.tif", "b.tif"]) dataTransfer.items.add(new File(parts, name));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }""",
        content,
    )
    expect(page.locator("#queue-summary")).to_have_text("2 files: 2 found")
    expect(page.locator(".notice")).to_contain_text("Only the best 12")
    check_state(page, "limits")
    press_button(page, "Show more")
    expect(page.locator("#pages .card")).to_have_count(14)
    press_button(page, "Show this page")
    expect(page.locator("polygon.found:visible")).to_have_count(2)

    with serve_in_thread(create_app(museum, search_timeout=0)) as other_url:
        page.goto(other_url)
        upload_files(page, {"slow.png": make_test_image(99)})
        expect(page.locator("#status")).to_have_text("No match in the part that was examined")
        check_state(page, "truncated")


def test_files_of_a_dropped_directory_are_named_by_path(browser, url):
    with open_page(browser) as page:
        page.goto(url)
        page.evaluate(
            """content => {
                const file = resolve => resolve(new File([new Uint8Array(content)], "1.png"));
                const files = ["/a/1.png", "/b/1.png"].map(fullPath => ({ isFile: true, fullPath, file }));
                const batches = [files, []];
                const reader = { readEntries: resolve => resolve(batches.shift()) };
                const directory = { isDirectory: true, createReader: () => reader };
                const items = [{ kind: "file", webkitGetAsEntry: () => directory, getAsFile() {} }];
                document.dispatchEvent(Object.assign(new Event("drop"), { dataTransfer: { items } }));
            }""",
            list(encode_image(make_test_image(3))),
        )
        expect(page.locator("#queue-summary")).to_have_text("2 files: 2 found")
        expect(page.locator("#queue li span")).to_have_text(["a/1.png", "b/1.png"])


def test_duplicates_are_reviewed_and_exported_but_not_deleted(page, museum, url, tmp_path):
    page.goto(url)
    page.get_by_role("link", name="Duplicates").press("Enter")
    page.locator("summary").press("Enter")
    page.get_by_label("Words").fill("b")
    page.keyboard.press("Enter")
    expect(page.locator("#filter-status")).to_contain_text("3 entries pass")
    page.get_by_label("edited copies").press("Space")
    press_button(page, "Find duplicates")
    expect(page.locator("#scan-status")).to_contain_text("1 group. The scan is complete.")
    expect(page.locator(".group .verdict")).to_have_text(
        ["Best copy", "Same image", re.compile("^Edited copy")]
    )

    press_button(page, "Keep the best")
    for select in page.get_by_label("Decision").all()[::-1]:
        select.select_option("remove")
    expect(page.locator("#announcement")).to_have_text("Keep at least one entry of a group.")
    check_state(page, "duplicates")
    page.get_by_role("button", name="Inspect").last.press("Enter")
    expect(page.locator("#copy .difference").first).to_be_visible()
    page.keyboard.press("Escape")
    (path := tmp_path / "decisions.csv").write_text(download_text(page, "Export decisions"))
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert [(row["best"], row["decision"]) for row in rows] == [("true", "keep"), *[("false", "remove")] * 2]
    assert f"'{UNSAFE_TEXT}" in [row["id"] for row in rows] and len(museum) == 26
    output = invoke_command("remove", museum.path, "--duplicates", path, "--dry-run").stdout
    assert output.splitlines() == [f"would remove {row['id']}" for row in rows[1:]]


def test_token_and_connection_failures_can_be_retried(page, museum):
    app, alert = create_app(museum, read_token="se-cret"), page.locator("#error")
    with serve_in_thread(app) as url:
        page.goto(url)
        for token, message in (
            ("", "Enter the token"),
            ("se\u2013cret", "cannot contain “\u2013”"),
            ("x", "not accepted"),
        ):
            expect(page.locator("#token")).to_be_focused()
            page.locator("#token").fill(token)
            page.keyboard.press("Enter")
            expect(alert).to_contain_text(message)
        check_state(page, "token")
        page.locator("#token").fill("se-cret")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("among 26 pictures")

    upload_files(page, {f"{n}.png": make_test_image(3) for n in range(3)})
    expect(alert).to_contain_text("The service cannot be reached")
    expect(page.locator("#queue-summary")).to_have_text("3 files: 3 paused")
    check_state(page, "unreachable")
    with serve_in_thread(app, urlsplit(url).port):
        press_button(alert, "Try again")
        expect(page.locator("#queue-summary")).to_have_text("3 files: 3 found")
        expect(alert).to_be_hidden()
    accept_failed_requests(page)
