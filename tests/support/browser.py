"""Drives the web console in a real Chromium, through Playwright."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from fnplane_contracts.hosts import is_loopback
from tests.support.servers.programs import install_debian_packages
from tests.support.waiting import DEADLINE


class BrowserTab:
    """A browser tab that finds elements as a screen reader would, by role and label.

    While a dialog is open, only the elements in that dialog are found.
    """

    def __init__(self, context, faults):
        self.page = page = context.new_page()
        self.faults = faults
        page.set_default_timeout(1000 * DEADLINE)
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("console", self._record_console_error)
        page.on("request", self._record_external_request)

    def _record_console_error(self, message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            self.faults.append(message.text)

    def _record_external_request(self, request):
        if not is_loopback(urlsplit(request.url).hostname or ""):
            self.faults.append(f"The page fetched the external URL {request.url}")

    @contextmanager
    def another(self, url):
        """Open `url` in a second tab that shares this tab's cookies, and close that tab after the block."""
        tab = BrowserTab(self.page.context, self.faults)
        tab.page.goto(url)
        yield tab
        tab.page.close()

    @property
    def _active_region(self):
        return self.page.locator("dialog[open], body:not(:has(dialog[open]))").last

    def role(self, role, name=None):
        return self._active_region.get_by_role(role, name=name, exact=True)

    def press(self, name):
        self.role("button", name).or_(self.role("link", name)).first.press("Enter")

    def field(self, label):
        return self._active_region.get_by_label(label, exact=True)

    def fill(self, values):
        for label, value in values.items():
            self.field(label).fill(str(value))

    def expect_text(self, *texts):
        for text in texts:
            expect(self.page.get_by_text(text).first).to_be_visible()

    def expect_heading(self, heading):
        expect(self.page.get_by_role("heading", name=heading, level=1)).to_be_visible()

    def visit(self, section):
        """Follow the navigation link to a section of the console, and wait for the section's heading."""
        self.role("navigation", "Sections").get_by_role("link", name=section).press("Enter")
        self.expect_heading(section)

    def download(self, name):
        """Press the button or link called `name`, and return the path of the file that it downloads."""
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.path()


@contextmanager
def chromium(**context_options):
    """Start Chromium and yield a tab.

    The test fails if a script raises an error, violates the content security policy or fetches from another host.
    """
    install_debian_packages({"chromium": "chromium"})
    expect.set_options(timeout=1000 * DEADLINE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        )
        tab = BrowserTab(browser.new_context(**context_options), [])
        try:
            yield tab
        finally:
            print(*tab.faults, tab.page.url, tab.page.inner_text("body"), sep="\n")  # pytest shows it on a failure.
            browser.close()
        assert not tab.faults
