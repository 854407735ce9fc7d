import shlex

from tests.reports.simulation import failure, report_on, row, verdicts


def refused(number, model, *operators, **fields):
    blockers = [{"category": "unsupported_operator", "message": name} for name in operators]
    return row(number, model, **failure("refused", stage="parse", blockers=blockers, **fields))


def test_fixes_are_ranked_by_the_models_that_they_free():
    needs = {"a": "XY", "b": "XY", "c": "XW", "d": "Z", "e": "Z", "f": "Y"}
    rows = [
        refused(0, model, *operators, precision=precision)
        for model, operators in needs.items()
        for precision in ("fp32", "fp16")
    ]
    groups = report_on(rows, since=None).failures
    assert [(g.cause.pattern, len(g.jobs), g.unblocks, g.unblocks_in_turn) for g in groups] == [
        ("Z", 4, 2, 2),
        ("Y", 6, 1, 1),
        ("X", 6, 0, 2),
        ("W", 2, 0, 1),
    ]


def test_a_group_knows_when_it_began_and_which_jobs_have_just_joined():
    rows = verdicts("PFPP", "mended") + verdicts("PPFF", "old") + verdicts("PPPF", "new")
    (group,) = report_on(rows, since=None).failures
    assert group.models == ["new", "old"]
    assert [job.model for job in group.new_jobs] == ["new"]
    assert (group.first_seen.name, group.last_seen.name) == ("n1", "n3")


def test_a_name_stays_one_word_of_the_command():
    source = "/zoo/it's; rm $(x).onnx"
    (group,) = report_on([row(0, **failure(source=source))], since=None).failures
    assert shlex.split(group.reproduce)[:3] == ["farm", "compile", source]
