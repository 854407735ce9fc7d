import json
import math

import pytest

from farm.results import Blocker, Kernel, OutputError, Result, Status
from farm.store import Store
from tests.farm.test_store import run

ROW = {
    "run": "night",
    "started": "2026-12-24T03:00:00+00:00",
    "commit": "abc123",
    "hardware": "Gerät",
    "model": "resnet",
    "target": "cpu",
    "precision": "fp32",
    "status": "pass",
    "stage": None,
    "category": None,
    "message": None,
    "compile_s": 1.5,
    "latency_ms": 1234.25,
    "rel_error": 1e-06,
}
HEADER = ",".join(ROW)
LINE = ",".join("" if value is None else str(value) for value in ROW.values())
CSV = f"{HEADER}\n{LINE}\n"
SEMICOLONS = CSV.replace(",", ";").replace(".", ",")
OUTER = {name: ROW[name] for name in ("run", "commit", "hardware")}
INNER = {name: value for name, value in ROW.items() if name not in OUTER}


@pytest.fixture
def load(cli, tmp_path):
    def load(content):
        (tmp_path / "rows").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("import", "rows")

    return load


@pytest.mark.parametrize(
    "content",
    [
        json.dumps([ROW]),
        json.dumps(ROW) + "\n",
        json.dumps({"rows": [ROW]}).encode("utf-16"),
        json.dumps([ROW]) * 2,
        json.dumps(OUTER | {"results": [INNER | {"commit": None}]}),
        json.dumps({"hardware": "any", "results": [ROW]}),
        f"{LINE}\n{HEADER}\n",
        "Nightly results,2026-12-24\n" + f"{LINE}\n" * 40 + HEADER,
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace("\n", "\r").encode("cp1252"),
        CSV.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace("1234,25", "1.234,25"),
        CSV.replace("1234.25", '"1,234.25"'),
        f"Nightly results\n\n{HEADER.upper().replace('_', ' ')}\n,,,\n{LINE}\n\n{HEADER}\n",
        CSV.replace(",,,,", ",NULL,N/A,-,").replace("pass", " Pass "),
        CSV.replace(ROW["started"], "2026122403"),
        CSV.replace(ROW["started"], "20261224030000"),
        CSV.replace(ROW["started"], "12/24/2026 3:00 AM"),
        CSV.replace(ROW["started"], "24.12.2026 04:00 +0100"),
    ],
)
def test_rows_load_as_people_save_them(cli, load, caplog, content):
    assert load(content).code == 0
    assert not caplog.text
    (row,) = json.loads(cli("results", "--format", "json").out)
    assert {name: row[name] for name in ROW} == ROW


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("[]", "has no rows"),
        (json.dumps([ROW])[:-9], "not valid JSON"),
        (json.dumps([ROW, 7]), "row 2 is not an object"),
        (json.dumps([ROW, ROW | {"model": None}]), "row 2 has no model"),
        (json.dumps([ROW, ROW | {"latency_ms": 2}]), "different results of one job"),
        (json.dumps([ROW, ROW | {"model": "b", "commit": "x"}]), "has the commit abc123"),
        (json.dumps([ROW | {"latency_ms": -1}]), "latency_ms is -1"),
        (json.dumps([ROW | {"shapes": {"x": 3}}]), "shapes is"),
        (json.dumps([ROW | {"shapes": {"x": ["n", 3]}}]), "the sizes that ran"),
        (json.dumps([ROW | {"latency_samples_ms": [1, math.inf]}]), "latency_samples_ms is"),
        (json.dumps([ROW | {"blockers": [{"category": "shape"}]}]), "needs a message"),
        (json.dumps([ROW, {**ROW, "model": "b", "brnch": "x"}]), "row 2: unknown field brnch"),
        (json.dumps([ROW, ROW | {"model": "b", "branch": "x"}]), "has the branch None"),
        (CSV + LINE.replace("12-24", "12-25"), "a name of its own"),
        (CSV.replace(",,1.5", ',"open,1.5') + LINE, "line 2: a quotation mark is not closed"),
        (CSV.replace(",,1.5", ',"open,1.5') + LINE.replace(",1.5", '",1.5'), "holds the next rows"),
        (CSV.removesuffix("34.25,1e-06\n"), "cut off"),
        (CSV.replace("status,", "state,"), "a column for status"),
        (CSV.replace("latency_ms", "latncy_ms"), "did you mean latency_ms"),
        (CSV.replace("pass", "great"), "line 2: status is 'great'"),
        (CSV.replace("1.5", "1,5"), "line 2 has more cells"),
        (f"{LINE.replace('1.5', 'slow')}\n{CSV}", "line 1: compile_s is 'slow'"),
        (
            SEMICOLONS.replace("rel_error", "latency_samples_ms").replace("1e-06", "4,5,4,6"),
            "commas",
        ),
        (CSV.replace(ROW["started"], "01/02/2026"), "more than one day"),
        (CSV.replace(",", ";").replace("1.5;1234.25", "2;1,234"), "write 1234 or 1.234"),
    ],
)
def test_a_faulty_file_is_refused_whole_with_its_place(load, tmp_path, content, cause):
    printed = load(content)
    assert (printed.code, printed.err.count("\n")) == (2, 1)
    assert cause in printed.err
    assert not (tmp_path / "farm.db").exists()


@pytest.mark.parametrize(
    ("given", "shapes", "checked"),
    [
        ({"x": "1x3"}, {"x": [1, 3]}, None),
        ("x=1x3, ids:0=7", {"x": [1, 3], "ids:0": [7]}, None),
        ("1x3", {"0": [1, 3]}, None),
        ([1, 3], {"0": [1, 3]}, None),
        ([[1, 3], [7]], {"0": [1, 3], "1": [7]}, None),
        ([{"x": [1]}, {"x": [2]}], {"x": [1]}, [{"x": [1]}, {"x": [2]}]),
        ([], None, None),
    ],
)
def test_shapes_load_in_each_usual_spelling(cli, load, given, shapes, checked):
    assert load(json.dumps([ROW | {"shapes": given, "rel_error": math.inf}])).code == 0
    (row,) = json.loads(cli("results", "--format", "json").out)
    assert (row["shapes"], row["checked_shapes"], row["rel_error"]) == (shapes, checked, None)


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (f"{LINE.replace('pass', 'great')}\n{CSV}", "line 1 is skipped"),
        (f"# {LINE}\n{CSV}", "line 1 is skipped"),
        (f"{HEADER},median_ms,Git SHA,note\n{LINE},4,abc,\n", "not imported: git_sha, median_ms"),
        (json.dumps([ROW | {"latency_min_ms": 4}]), "not imported: latency_min_ms"),
        (f",{HEADER}\n0,{LINE}\n", "not imported: one without a heading"),
        (json.dumps({"host": {}, "duration_s": 9, "rows": [ROW]}), "imported: duration_s, host"),
        (CSV.replace(ROW["started"], "26-12-24 03:00"), "year last, as 2024-12-26"),
        (CSV.replace(ROW["started"], "24/12/26"), "year last, as 2026-12-24"),
        (CSV + LINE.replace("night", "noon"), "stay as listed: 'night' before 'noon'"),
    ],
)
def test_what_is_left_out_or_assumed_is_said_once(load, caplog, content, warning):
    assert load(content).code == 0
    (said,) = caplog.messages
    assert warning in said


@pytest.mark.parametrize(
    ("days", "names"),
    [
        ((2, 2), ("n10", "n9")),
        ((2, 2), ("n9", "n10")),
        ((2, 2, 1), ("broken", "good", "first")),
        ((1, 2, 2), ("first", "good", "broken")),
        ((1, 2, 2), ("n99", "n9", "n10")),
    ],
)
def test_runs_of_one_day_are_in_the_order_that_the_file_shows(cli, load, caplog, days, names):
    rows = [
        ROW
        | {"run": name, "started": f"2026-12-0{day}"}
        | {"status": "error" if name in ("n10", "broken") else "pass"}
        for day, name in zip(days, names, strict=True)
    ]
    load(json.dumps(rows))
    assert cli("report", "--fail-on-regression").code == 1
    assert not caplog.text


@pytest.mark.parametrize(
    ("latency", "cell", "samples"),
    [
        ("", "4,5 4,6 4,7", [4.5, 4.6, 4.7]),
        ("", "4,5; 4,625", [4.5, 4.625]),
        ("", "4,5, 4,6", [4.5, 4.6]),
        ("", "1,234.5 1,240.5", [1234.5, 1240.5]),
        ("", "4.5,4.6", [4.5, 4.6]),
        ("", "4, 5", [4, 5]),
        ("", "4.5,4.6,\n4.7", [4.5, 4.6, 4.7]),
        ("4,5", "4,5", [4.5]),
        ("4.5", "4,5", [4, 5]),
        ("4,5", "[4,5]", [4, 5]),
        ("4,5", "4.500 4.625", [4.5, 4.625]),
        ("4,5", "4.500, 4.625", [4.5, 4.625]),
        ("4,5", "4.5,5", [4.5, 5]),
    ],
)
def test_samples_are_not_split_at_a_decimal_comma(cli, load, latency, cell, samples):
    header = "run;started;model;target;precision;status;latency_ms;latency_samples_ms"
    load(f'{header}\nn;2026-12-24;m;cpu;fp32;pass;{latency};"{cell}"\n')
    assert json.loads(cli("results", "--format", "json").out)[0]["latency_samples_ms"] == samples


@pytest.mark.parametrize("ref", ["origin/a/b", "refs/heads/a/b", "refs/remotes/origin/a/b"])
def test_a_branch_is_named_as_a_sweep_names_it(cli, load, ref):
    load(json.dumps({"branch": ref, "results": [ROW]}))
    assert json.loads(cli("results", "--format", "json").out)[0]["branch"] == "a/b"


def test_importing_twice_changes_nothing(cli, load):
    load(CSV)
    before = cli("results", "--all", "--format", "json").out
    assert load(CSV).out == "Imported 0 rows of 1 run; 1 were there already\n"
    assert cli("results", "--all", "--format", "json").out == before


@pytest.mark.parametrize(
    ("old", "new", "conflict"),
    [
        ("abc123", "def456", "the commit abc123"),
        ("12-24", "12-25", "the start 2026-12-24"),
        ("pass", "crash", "status pass"),
        ("1234.25", "2000", "latency_ms 1234.25"),
    ],
)
def test_a_stored_run_is_not_mixed_with_another_of_its_name(load, old, new, conflict):
    load(CSV)
    assert f"already stored with {conflict}" in load(CSV.replace(old, new)).err


def test_a_run_is_recognised_when_its_commit_is_abbreviated(load):
    load(CSV.replace("abc123", "1a2b3c4d" * 5))
    assert "1 were there already" in load(CSV.replace("abc123", "1a2b3c4")).out


def test_a_date_in_the_future_is_remarked_on(load):
    assert "dated in the future, on 2926-12-24" in load(CSV.replace("2026", "2926")).err


def test_backslashes_in_another_programs_table_are_left_alone(cli, load):
    load(CSV.replace(",,1.5", r",C:\x86\\u2020,1.5"))
    assert json.loads(cli("results", "--format", "json").out)[0]["message"] == r"C:\x86\\u2020"


@pytest.mark.parametrize("form", ["json", "csv"])
def test_every_field_survives_export_and_import(cli, tmp_path, database, form):
    result = Result(
        model="=cmd()",
        target="hip:gfx942",
        precision="fp16",
        hardware="MI300X",
        status=Status.ERROR,
        message='two lines\nwith "quotes", and; \x1b[1mmore\r \\x1b \\\x07 \u202e',
        log="'=1+1",
        rules_version=2,
        blockers=(Blocker("unsupported_operator", "Foo", "Foo"),),
        stage_seconds={"parse": 0.125},
        compile_s=1.234,
        latency_ms=2.0,
        latency_samples_ms=(1.0, 3.0),
        outputs=(OutputError("y", False, None),),
        weak_reference=False,
        shapes={"x": (1, 3)},
        checked_shapes=({"x": (1, 3)}, {"x": ()}),
        kernels=(Kernel("k0", "conv", 96, 0, 4096),),
        host_operators=("CategoryMapper",),
        spills=0,
    )
    with Store.open(str(tmp_path / "farm.db")) as store:
        store.import_runs(
            [(run(commit="abc", dirty=True, branch="b", versions={"numpy": "2"}), [result])]
        )
    exported = cli("results", "--format", form).out
    (tmp_path / "rows").write_text(exported)
    assert cli("import", "rows", "--db", database).code == 0
    assert cli("results", "--format", form, "--db", database).out == exported
    copied, original = (cli("results", "--format", "json", *db) for db in (["--db", database], []))
    assert copied == original
    assert form == "json" or ",'=cmd()," in exported
