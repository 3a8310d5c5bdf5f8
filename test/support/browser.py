"""Headless Chromium, for the status page and CORS."""

import os
import shutil

from selenium import webdriver

QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"


def open_browser():
    """None if Chromium or its driver is not installed."""
    browser, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (browser and driver):
        return None
    options = webdriver.ChromeOptions()
    options.binary_location, options.accept_insecure_certs = browser, True  # The tests sign their own.
    for flag in ("headless", "disable-dev-shm-usage", *QUIET.split(), *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))
