"""The site and the one-file report, in Chromium."""

import json
import shlex
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select

from farm.cli import main
from reports.formats import page
from reports.formats.repository import Repository
from tests.environment import need
from tests.reports import browser, team
from tests.reports.simulation import AWKWARD, awkward_report, report_on, row

REPOSITORY = "https://git.example.com/team/compiler"
TRACKER = "https://bugs.example.com/7"


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    need(browser.installed(), "chromium and chromedriver on the PATH")
    with browser.start(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder with site/, report.html and report.json, all of the team's history."""
    folder = tmp_path_factory.mktemp("published")

    def farm(*arguments):
        assert main([*map(str, arguments), "--db", str(folder / "farm.db")]) == 0

    (folder / "rows.json").write_text(json.dumps(team.history()))
    farm("import", folder / "rows.json")
    farm("triage", "--model", "refused00", "--format", "json", "-o", folder / "causes.json")
    [cause] = json.loads((folder / "causes.json").read_text())
    farm("known", "add", cause["signature"], "--url", TRACKER)
    farm(
        "accept",
        "refused01",
        "--kind",
        "status",
        "--since",
        "n6",
        "--reason",
        "it needs a custom operator",
    )
    flags = ["--since", "n6", "--repo-url", REPOSITORY]
    farm("publish", folder / "site", *flags)
    for name in ("report.html", "report.json"):
        farm("report", "--branch", "main", *flags, "-o", folder / name)
    return folder


@pytest.fixture
def read(chromium):
    def read(path):
        return browser.Reader(chromium, path if isinstance(path, str) else path.as_uri()).open()

    yield read
    assert chromium.get_log("browser") == []


@pytest.fixture
def site(read, published):
    return read(published / "site/index.html")


@pytest.fixture(params=["site/index.html", "report.html"])
def either(read, published, request):
    return read(published / request.param)


@pytest.mark.slow
def test_the_overview_has_the_findings_of_the_report(either, published):
    report = json.loads((published / "report.json").read_text())
    assert {each["model"] for each in report["regressions"]} == {"broken", "slowed"}
    for table in ("regressions", "missing"):
        assert either.names(table) == [each["model"] for each in report[table]]
    assert len(report["failures"]) == team.CAUSES + 3
    assert either.names("causes-of-failure") == [each["pattern"] for each in report["failures"]]


@pytest.mark.slow
def test_a_regression_leads_to_its_commits_its_cause_and_the_whole_error(either):
    links = either.texts("#regressions tbody tr:first-child a[href^=http]", "href")
    paths = ["commit/c0ffeea", "commit/c0ffeeb", "compare/c0ffeea...c0ffeeb"]
    assert links == [f"{REPOSITORY}/{path}" for path in paths]
    either.click("the tile is too wide", "#regressions")
    assert either.texts(".command") == ["farm compile broken --target cpu --precision fp16"]
    either.click("broken", "#jobs")
    assert either.texts("pre.message") == [team.LONG_MESSAGE]
    assert either.texts("pre.log") == ["what the job printed"]


@pytest.mark.slow
def test_a_slowdown_leads_to_its_kernels(site):
    cells = site.click("Kernels", "#regressions").texts("#kernels-0 td")
    assert (cells[0], cells[-2:]) == ("slower", ["gemm_0", "fc1"])


@pytest.mark.slow
def test_the_commands_of_a_regression_are_ones_that_the_farm_takes(site, capsys):
    commands = site.texts("#regressions .command")
    assert {command.split()[1] for command in commands} == {"compile", "perf", "bisect"}
    for command in commands:
        assert main([*shlex.split(command)[1:], "--help"]) == 0, capsys.readouterr().err


@pytest.mark.slow
def test_the_pass_rate_has_a_line_for_each_engine_and_no_fall_at_a_rerun(site):
    labels = ["cpu fp32 onnxruntime", "cpu fp32 compiler", "cpu fp16 compiler"]
    assert site.texts("#trend .u-label") == labels
    tip = site.tip("#trend", 1)
    assert tip.startswith("rerun11")
    assert "cpu fp32 compiler: 115 of 145" in tip
    ActionChains(site.driver, 0).click().perform()
    assert site.settled().texts("h1") == ["Run rerun11"]


@pytest.mark.slow
def test_old_and_known_results_are_marked(either):
    def statuses(model):
        return either.open(**{"models.search": model}).texts("#models td.group:not(.number)")

    assert statuses("skipped") == ["not run pass on 2026-01-11"] * 2
    assert statuses("lost") == ["no verdict pass on 2026-01-11"] * 2
    assert statuses("refused00") == ["error known"] * 2
    assert statuses("refused01") == ["error known"] * 2
    assert statuses("refused02") == ["error"] * 2


@pytest.mark.slow
def test_a_nan_sorts_as_the_worst_error_and_a_gap_goes_last(site):
    assert site.open(**{"models.sort": "-fp16 error"}).names()[:2] == ["overflows", "imprecise"]
    ascending = site.open(**{"models.sort": "fp16 error", "models.rows": 999}).names()
    assert ascending.index("net0") < ascending.index("overflows") < ascending.index("refused00")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "count"), [("ONNXRUNTIME", 20), ("regressed", 2), ("nan", 1), ("the end", 1)]
)
def test_search_reads_what_is_shown_and_the_messages(site, words, count):
    assert len(site.open(**{"models.search": words}).names()) == count


@pytest.mark.slow
def test_the_address_holds_the_state_and_back_restores_it(site):
    site.click("Models", "nav").find("#models input").send_keys("net1")
    site.click("latency ms", "#models")
    found = site.names()
    assert found[:2] == ["net109", "net108"]
    Select(site.find("#models select")).select_by_value("failing")
    assert site.names() == []
    site.back().click("net109").back()
    for _ in ("after Back", "in a new window"):
        assert site.names() == found
        assert site.texts("#models :is(input, select)", "value") == ["net1", ""]
        assert site.texts("[aria-sort=ascending]") == ["latency ms"]
        site.driver.refresh()
        site.settled()


@pytest.mark.slow
def test_a_long_table_says_that_it_is_cut_and_keeps_its_header_in_view(site):
    assert site.texts("#models .more") == ["These are the first 100 of 166. Show more"]
    assert len(site.click("Show more", "#models").names()) == 166
    site.driver.execute_script("scrollTo(0, document.body.scrollHeight)")
    top = "return document.querySelector('#models th').getBoundingClientRect().top"
    assert 0 < site.driver.execute_script(top) < 60


@pytest.mark.slow
def test_a_run_has_its_own_results_and_findings(either):
    either.click("Runs", "nav").click("n8", "#runs")
    assert either.texts("dd a[href^=http]", "href") == [f"{REPOSITORY}/commit/c0ffee8"]
    assert either.names("regressions") == ["slowed"] * 2
    assert either.texts("#models .count") == ["146 of 146"]


@pytest.mark.slow
def test_a_branch_has_its_own_overview_and_is_drawn_beside_main(site):
    Select(site.find("nav select")).select_by_value("feature")
    assert set(site.settled().names("regressions")) == {"net0", "net1", "net2"}
    labels = site.click("net0", "#regressions").texts(".plots section:first-child .u-label")
    assert {"cpu fp32 compiler", "cpu fp32 compiler on main", "failed"} <= set(labels)


@pytest.mark.slow
@pytest.mark.parametrize("width", [1280, 1000, 390])
def test_nothing_is_cut_off(site, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    site.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    beyond = """return [...document.querySelectorAll("td, th, canvas, pre, select")]
        .filter((node) => node.getBoundingClientRect().right > document.body.clientWidth).length"""
    try:
        for view, name in [("", ""), ("causes", ""), ("run", "n11"), ("model", "broken")]:
            assert site.open(view=view, name=name).driver.execute_script(beyond) == 0, view
    finally:
        site.driver.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


@pytest.mark.slow
def test_the_site_works_in_a_folder_of_a_web_server(read, published):
    handler = partial(SimpleHTTPRequestHandler, directory=published)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            reader = read(f"http://127.0.0.1:{server.server_port}/site/")
            assert len(reader.click("slowed", "#regressions").names("history")) == 20
        finally:
            server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("view", ["model", "run", "cause"])
def test_a_name_that_is_not_there_is_said_to_be_so(site, view):
    assert site.open(view=view, name="constructor").texts("h1")[0].startswith(f"No {view}")


def test_names_and_messages_stay_text(read, tmp_path):
    report = awkward_report()
    (tmp_path / "report.html").write_text(page.render(report), "utf-8")
    page.publish(tmp_path, {None: report}, report.history)
    for file in ("report.html", "index.html"):
        reader = read(tmp_path / file)
        names = reader.names()
        assert set(names) >= {name for name in AWKWARD if name.isprintable()}
        for name in (name for name in names if set(name) & set("<#\\")):
            assert reader.open(view="model", name=name).texts("h1") == [name]
            assert len(reader.names("history")) == 2
            assert reader.texts("main :is(script, img)") == []


def test_a_single_run_makes_a_page(read, tmp_path):
    (tmp_path / "report.html").write_text(page.render(report_on([row(0)], since=None)), "utf-8")
    reader = read(tmp_path / "report.html")
    assert reader.names() == ["net"]
    assert "cpu fp32: 1 of 1" in reader.tip("#trend", 0.5)


def test_a_file_with_a_long_history_says_what_it_leaves_out(read, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "_FILE_BYTES", 120)
    (tmp_path / "report.html").write_text(page.render(report_on([*map(row, range(9))])), "utf-8")
    reader = read(tmp_path / "report.html").open(view="model", name="net")
    assert reader.names("history") == ["n8", "n7", "n6"]
    assert "the last 3 runs" in reader.texts("main > p")[0]


def test_publishing_again_replaces_the_site_and_keeps_other_files(farm, tmp_path):
    farm.load([row(0), row(1)])
    farm("publish", "www")
    (tmp_path / "www/data/notes.js").write_text("mine")
    before = set((tmp_path / "www/data").iterdir())
    farm.load([row(2)])
    farm("publish", "www")
    after = set((tmp_path / "www/data").iterdir())
    # The overview and the model have changed, and the first two runs have not.
    assert (len(before - after), len(after - before)) == (2, 3)
    assert tmp_path / "www/data/notes.js" in after


def test_a_filter_or_a_window_that_leaves_a_branch_empty_still_makes_a_site(farm, read, tmp_path):
    farm.load([row(0, branch="main"), row(1, "other", branch="fix"), row(2, branch="main")])
    farm("publish", "www", "--model", "net", "--since", "1h")
    reader = read(tmp_path / "www/index.html")
    assert reader.texts("h1")[0].startswith("No runs")
    assert reader.open(branch="fix").texts("h1")[0].startswith("No runs")
    assert reader.open(view="model", name="net").names("history") == ["n2", "n0"]


@pytest.mark.slow
def test_dragging_zooms_a_chart_and_opens_no_run(site):
    over = site.find("#trend .u-over")
    drag = ActionChains(site.driver, 0).click_and_hold(over).move_by_offset(100, 0).release()
    drag.perform()
    assert site.settled().tip("#trend", 0.01).startswith(("n6", "ort6", "rerun5"))
    assert site.click("Reset zoom").tip("#trend", 0.01).startswith(("n0", "ort0"))


def test_publish_says_why_it_cannot(farm, tmp_path):
    farm.load([row(0)])
    (tmp_path / "index.html").write_text("<h1>Mine</h1>")
    assert "not one of the farm's pages" in farm("publish", ".", code=2)
    assert (tmp_path / "index.html").read_text() == "<h1>Mine</h1>"
    assert "cannot write" in farm("publish", "index.html", code=2)
    assert "filters" in farm("publish", "www", "--model", "other", code=2)
    assert "--repo-url" in farm("publish", "www", "--repo-url", "javascript://x", code=2)


def test_commits_link_to_the_remote_without_its_password(farm, tmp_path):
    remote = "https://ci:secret@git.example.com/team/compiler.git"
    for command in (["init", "-q"], ["remote", "add", "origin", remote]):
        subprocess.run(["git", *command], check=True)
    farm.load([row(0)])
    farm("publish", "www")
    for text in ((tmp_path / "www/index.html").read_text(), farm("report", "--format", "html")):
        assert f"{REPOSITORY}/commit/c0ffee0" in text
        assert "secret" not in text


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ("git@example.com:a/b.git\n", "https://example.com/a/b/commit/abcdef0"),
        ("ssh://git@example.com:2222/a/b.git", "https://example.com/a/b/commit/abcdef0"),
        ("http://example.com:3000/a/b/", "http://example.com:3000/a/b/commit/abcdef0"),
        ("https://example.com/b/+/{commit}", "https://example.com/b/+/abcdef0"),
        ("/srv/git/b.git", None),
    ],
)
def test_a_remote_gives_the_address_of_a_commit(address, url):
    assert Repository.at(address).commit("abcdef0")["url"] == url
    assert Repository.at(address).commit("v0.1.0")["url"] is None
