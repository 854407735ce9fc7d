"""`farm check`, in a repository whose engine has a made-up clock."""

import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

import model_zoo
from farm.check import snapshots
from farm.check.running import pair_of
from farm.jobs import Supervisor
from farm.jobs.job import PairedJob, PairedResult
from farm.jobs.messages import Share
from farm.results import KernelTime, Result, Status
from farm.sweep.code import find_engine
from reports.check import compare_pairs
from reports.findings import Run
from reports.formats import markdown
from reports.formats.check import check_sections
from reports.paired import Timing
from tests.diagnose.repository import git
from tests.farm.harness import write_model

ENGINE = Path(__file__).with_name("custom_engine.py").read_text()
CHECK = ("check", "models", "--base", "main", "--engine", "mine.py", "--precision", "fp32")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("init", "--initial-branch=main")
    Path(".gitignore").write_text("cache*\nprocess-*\nscratch\n")
    Path("mine.py").write_text(ENGINE)
    for operator in ("Abs", "Neg", "Tanh"):
        write_model(tmp_path / f"models/{operator.lower()}.onnx", "Identity", operator)
    git("add", ".")
    git("commit", "-m", "Start")
    git("switch", "-c", "change")
    return tmp_path


def change(*lines):
    Path("mine.py").write_text("\n".join([ENGINE, *lines, ""]))


def take_snapshots(build=None, engine="mine.py"):
    scratch = Path("scratch").absolute()
    commit = git("rev-parse", "HEAD")
    return snapshots.take_snapshots(Path.cwd(), commit, [find_engine(engine)], build, scratch)


def state():
    return git("status", "--short", "--ignored", "-uall", ":!cache", ":!process-*"), git("show-ref")


def test_exactly_the_slower_and_the_wrong_model_are_named(repository, farm):
    change("COST_MS['Abs'] = 1.2")
    git("commit", "-am", "Slow Abs down")
    change("COST_MS['Abs'] = 1.2", "WRONG = 'Tanh'")
    before = state()
    found = farm.json(*CHECK, code=1)
    assert state() == before

    wrong, slower = found["regressions"]
    assert (wrong["model"], wrong["kind"], wrong["after"]) == ("tanh", "status", "inaccurate")
    assert (slower["model"], slower["kind"], slower["ratio"]) == ("abs", "latency", 1.1)
    assert [(k["change"], k["after"], k["nodes"]) for k in slower["kernels"]] == [
        ("slower", ["abs"], ["y"])
    ]
    jobs = {job["model"]: job for job in found["jobs"]}
    assert (jobs["neg"]["result"], jobs["neg"]["timing"]) == ("same code", None)
    assert jobs["tanh"]["candidate"]["operator"] == "Tanh"
    farm.assert_no_process_is_left()


@pytest.mark.slow
def test_a_cluster_gets_both_trees_with_what_their_builds_made(repository, farm):
    change("COST_MS['Abs'] = 0.5")
    build = "echo 'import built' >> mine.py && touch built.py && echo built.py >> .gitignore"
    flags = ("--build", build, "--name", "abs", "--format", "md")
    printed = farm.run(*CHECK, *flags, "--address", farm.head().address).out()
    assert "## No regressions against main" in printed
    assert "| abs | cpu fp32 | 2 | 1,333 | 1,000 | +33.3% | faster |" in printed


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("WRONG_WHEN_TIMED = 'Abs'", "inaccurate"),
        pytest.param("syntax error", "error", marks=pytest.mark.slow),
        pytest.param(
            "Program.kernel_times = lambda *_: os.abort()", "crash", marks=pytest.mark.slow
        ),
    ],
)
def test_a_candidate_that_breaks_late_or_at_once_fails(repository, line, status):
    change(line)
    sides = take_snapshots()
    job = PairedJob(
        model=model_zoo.resolve_one("models/abs.onnx"),
        engine="mine",
        base=sides.base,
        tree=sides.candidate,
        budget_s=1,
        threshold=1.05,
        force_timing=True,
    )
    with Supervisor(Share(zoo=model_zoo.Settings(cache=repository / "cache"))) as supervisor:
        pair = pair_of(supervisor.run(job))
    assert (pair.base["status"], pair.candidate["status"]) == ("pass", status)
    assert pair.series.hardware == "Abacus"


def test_a_lost_fusion_shows_even_if_the_timing_is_unsettled():
    def side(*kernels):
        times = tuple(KernelTime(name, "", 1.0, 1, nodes) for name, nodes in kernels)
        job = {"model": "net", "target": "cpu", "precision": "fp32", "hardware": "h"}
        return Result(**job, status=Status.PASS, latency_ms=2.0, kernel_times=times)

    base, candidate = side(("fused", ("a", "b"))), side(("conv", ("a",)), ("relu", ("b",)))
    timing = Timing.of([[(2, 2 * ratio)] * 4 for ratio in (0.8, 1.1, 1.3)], 1.05)
    pair = pair_of(PairedResult(**vars(candidate), base=base, timing=timing))
    run = Run("main", datetime.now(UTC), "c0ffee0")
    found = compare_pairs([pair], run, run, 1.05)
    text = markdown.render(check_sections(found))
    assert (len(found.regressions), len(found.suspects)) == (0, 1)
    assert "but 1 timing unsettled" in text
    assert "| replaced | +1 | 1 | 2 | fused -&gt; conv, relu | a, b |" in text


def test_snapshots_have_new_files_lack_deleted_ones_and_keep_builds_apart(repository):
    Path("new.py").touch()
    Path(os.fsdecode(b"caf\xe9.txt")).touch()
    Path("models/abs.onnx").unlink()
    sides = take_snapshots("git rev-parse HEAD > version", engine="new.py")
    base, candidate = (Path(tree.folder) for tree in (sides.base, sides.candidate))
    assert [(top / "models/abs.onnx").exists() for top in (base, candidate)] == [True, False]
    assert [len([*top.glob("caf*")]) for top in (base, candidate)] == [0, 1]
    assert (base / "new.py").exists() and "both sides" in sides.remarks[0]
    assert (candidate / "version").read_text().strip() == git("rev-parse", "HEAD")
    assert not Path("version").exists()


def test_a_build_that_a_git_hook_starts_cannot_reach_the_repository(repository, monkeypatch):
    monkeypatch.setenv("GIT_DIR", str(repository / ".git"))
    take_snapshots("git tag built")
    assert git("tag") == ""


def test_the_base_of_a_partial_clone_is_fetched(repository):
    change("# New.")
    git("commit", "-am", "Change")
    git("config", "uploadpack.allowFilter", "true")
    git("clone", "--filter=blob:none", repository.as_uri(), "partial")
    clone, base = repository / "partial", git("rev-parse", "main")
    engine = find_engine("partial/mine.py")
    sides = snapshots.take_snapshots(clone, base, [engine], None, repository / "scratch")
    assert Path(sides.base.folder, "mine.py").read_text() == ENGINE


def test_each_side_has_its_own_commit_of_a_submodule(repository):
    git("init", "library")
    for text in ("old", "new"):
        Path("library/file").write_text(text)
        git("-C", "library", "add", "file")
        git("-C", "library", "commit", "-m", text)
        if text == "old":
            git("add", "library")
            git("commit", "-m", "Add a library")
    sides = take_snapshots()
    texts = [
        Path(tree.folder, "library/file").read_text() for tree in (sides.base, sides.candidate)
    ]
    assert texts == ["old", "new"]


@pytest.mark.parametrize(
    ("flags", "code", "complaint"),
    [
        (["--base", "nowhere"], 2, "has the commit 'nowhere'"),
        (["--threshold", "0.05"], 2, "percentage"),
        (["--build", "false"], 2, "the base does not build"),
        (["--build", "test ! -e new"], 1, "the working tree does not build"),
        (["--engine", "compiler", "--repo", "."], 2, "compiler is not in"),
        (["-o", "no/such/file.md"], 2, "cannot write"),
    ],
)
def test_what_cannot_be_checked_is_refused(repository, cli, flags, code, complaint):
    Path("new").touch()
    printed = cli(*CHECK, *flags)
    assert (printed.code, complaint in printed.err) == (code, True), printed.err
