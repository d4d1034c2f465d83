"""Launch Chromium with Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_LAUNCH_ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def launch_chromium():
    with sync_playwright() as playwright:
        # If Chromium is not on PATH, Playwright uses the build that scripts/test installed.
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_LAUNCH_ARGUMENTS)
        yield browser
        browser.close()
