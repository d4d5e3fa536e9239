"""A page in the system's headless Chromium."""

import shutil
from contextlib import contextmanager

from tests.support import needs

_OFFLINE = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def browser_page(width=1280, height=800, scale=1, arguments=()):
    """Gives a Playwright page. Playwright runs a loop of its own, so use it from a sync test."""
    from playwright.sync_api import sync_playwright

    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    program = needs.need(next(found, None), "chromium is not on PATH: install the chromium package")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, *arguments])
        try:
            size = {"width": width, "height": height}
            yield browser.new_page(viewport=size, device_scale_factor=scale)
        finally:
            browser.close()
