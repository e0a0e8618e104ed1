"""Playwright actions and checks for the review page.

With QBLI_SCREENSHOTS set to a directory, `check_state` saves a screenshot there.
"""

import io
import os
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
from axe_playwright_python.base import AXE_SCRIPT
from PIL import Image

from support.images import encode_image

# The results are filtered in the browser, because transferring all of them is slow.
_LIST_VIOLATIONS_SCRIPT = """async () => (await axe.run({ resultTypes: ["violations"] })).violations
    .filter(({ impact }) => ["serious", "critical"].includes(impact))
    .map(({ id, nodes }) => [id, nodes[0].html])"""


@contextmanager
def open_page(browser, width=1280, height=800, color_scheme="light"):
    """Fail on a console error, a dialog or a request to another host. `page.errors` may be cleared."""
    with browser.new_context(
        viewport={"width": width, "height": height}, color_scheme=color_scheme
    ) as context:
        context.grant_permissions(["clipboard-read", "clipboard-write"])
        page = context.new_page()
        page.errors, hosts = [], set()
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", lambda error: page.errors.append(repr(error)))
        page.on("dialog", lambda dialog: page.errors.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield page
        assert not page.errors and hosts <= {"127.0.0.1", None}


def accept_failed_requests(page):
    """The browser logs each failed request, whatever the page does about it."""
    page.errors[:] = [text for text in page.errors if not text.startswith("Failed to load resource")]


def check_state(page, name):
    """Require that the page fits its viewport, and has no serious accessibility violation."""
    page.wait_for_function(
        "() => [...document.querySelectorAll('.preview')].every(p => p.firstElementChild.naturalWidth)"
    )
    width = page.viewport_size["width"]
    if directory := os.environ.get("QBLI_SCREENSHOTS"):
        page.screenshot(
            path=Path(directory, f"{width}-{name}.png"), full_page=not page.locator("dialog[open]").count()
        )
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    assert page.evaluate(_LIST_VIOLATIONS_SCRIPT) == []


def upload_files(page, files):
    contents = {
        name: value if isinstance(value, bytes) else encode_image(value) for name, value in files.items()
    }
    page.set_input_files(
        "#file", [{"name": n, "mimeType": "image/png", "buffer": c} for n, c in contents.items()]
    )


def press_button(scope, name):
    scope.get_by_role("button", name=name).first.press("Enter")


def download_text(page, button_name):
    with page.expect_download() as download:
        press_button(page, button_name)
    return download.value.path().read_text("utf-8-sig")


def correlate_screenshot(locator, image):
    screenshot = Image.open(io.BytesIO(locator.screenshot()))
    return np.corrcoef([np.ravel(i.convert("L").resize((60, 44))) for i in (screenshot, image)])[0, 1]
