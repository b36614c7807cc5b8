"""The system's Chromium, kept off the network."""

import contextlib
import shutil

from playwright.sync_api import sync_playwright

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_OFFLINE)
