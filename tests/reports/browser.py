"""A headless Chromium that can reach no host but this one."""

import os
import shutil
from urllib.parse import urlencode

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1400,1150",
]


def installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    # Given the driver's path, Selenium does not go looking for one on the internet.
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


class Reader:
    """Uses the page at `url` as a reader would."""

    def __init__(self, driver, url):
        self.driver, self.url = driver, url

    def open(self, **state):
        self.driver.get(f"{self.url}#{urlencode(state)}")
        return self.settled()

    def settled(self):
        """Waits until the view is drawn, and its charts have their size."""
        self.driver.execute_async_script("requestAnimationFrame(arguments[0])")
        WebDriverWait(self.driver, 30, 0.02).until(lambda _: self.texts("main[aria-busy=false] h1"))
        return self

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def click(self, text, within="body"):
        target = self.find(within).find_element(By.XPATH, f".//*[text()={text!r}]")
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", target)
        target.click()
        return self.settled()

    def back(self):
        self.driver.back()
        return self.settled()

    def texts(self, selector, field="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map(n => n[arguments[1]])"
        return self.driver.execute_script(script, selector, field)

    def names(self, table="models"):
        return self.texts(f"#{table} td.name")

    def tip(self, chart, share):
        """The tooltip at that share of the chart's width."""
        over = self.find(f"{chart} .u-over")
        offset = int((share - 0.5) * (over.size["width"] - 2))
        ActionChains(self.driver, 0).move_to_element_with_offset(over, offset, 0).perform()
        return self.settled().texts(f"{chart} .tip")[0]
