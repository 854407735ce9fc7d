import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from reports.formats import page
from tests.environment import need
from tests.reports import browser
from tests.reports.simulation import AWKWARD, awkward_report, failure, report_on, row


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    need(browser.installed(), "chromium and chromedriver on the PATH")
    with browser.start(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture
def visit(chromium, tmp_path):
    def visit(report):
        path = tmp_path / "report.html"
        path.write_text(page.render(report), "utf-8")
        chromium.get(path.as_uri())
        return chromium

    yield visit
    assert chromium.get_log("browser") == []


@pytest.fixture(scope="module")
def report():
    rows = [
        row(night, f"net{number}", precision=precision, latency_ms=(150 - number) / speed)
        for night in range(4)
        for number in range(150)
        for precision, speed in (("fp32", 1), ("fp16", 2))
    ]
    rows[-1] |= failure("the tile is too wide", "limit")
    return report_on(rows)


def texts(driver, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
    return driver.execute_script(script, selector)


def names(driver):
    return texts(driver, "tr.model button")


def test_the_charts_show_the_pass_rate_and_the_categories(visit, report):
    driver = visit(report)
    assert texts(driver, "#trend circle title")[-1].startswith("fp16: 149 of 150")
    assert texts(driver, "#categories span") == ["limit", "1"]


def test_fp32_stands_beside_fp16(visit, report):
    cells = texts(visit(report), "tr.model:first-child td")
    assert cells == ["net0", "", "pass", "150", "2", "1.0e-6", "pass", "75", "2", "1.0e-6", "2.00x"]


def test_the_table_sorts_by_number_and_shows_more(visit, report):
    driver = visit(report)
    latency = driver.find_element(By.XPATH, "//table[@id='models']//button[.='latency ms']")
    latency.click()
    assert names(driver)[:2] == ["net149", "net148"]
    latency.click()
    assert names(driver) == [f"net{number}" for number in range(100)]
    driver.find_element(By.ID, "more").click()
    assert len(names(driver)) == 150


def test_search_and_filter_narrow_the_table(visit, report):
    driver = visit(report)
    driver.find_element(By.ID, "search").send_keys("NET14")
    assert len(names(driver)) == 11
    Select(driver.find_element(By.ID, "filter")).select_by_value("worse")
    assert names(driver) == ["net149"]


def test_a_row_opens_to_its_error_and_its_plots(visit, report):
    driver = visit(report)
    driver.find_element(By.ID, "search").send_keys("too wide")
    driver.find_element(By.CSS_SELECTOR, "tr.model button").click()
    assert texts(driver, "tr.history pre") == ["fp16 limit: the tile is too wide"]
    assert len(texts(driver, "tr.history polyline")) == 6


def test_names_and_messages_stay_text(visit):
    driver = visit(awkward_report())
    driver.execute_script("document.querySelectorAll('tr.model').forEach(row => row.click())")
    assert set(names(driver)) >= {name for name in AWKWARD if name.isprintable()}
    assert driver.title != "run"
    assert len(texts(driver, "script, img")) == 2


def test_a_single_run_makes_a_page(visit):
    driver = visit(report_on([row(0)], since=None))
    assert names(driver) == ["net"]
    assert len(texts(driver, "#trend circle")) == 1
