"""A program written against a release keeps working in every later one."""

import pytest
from compatibility import commands, facts, inputs, python_api
from compatibility.collect import collect

RELEASES = sorted(facts.RECORDS.glob("*.txt"))


@pytest.fixture(scope="module")
def offered(tiny_server, launch_for_module, tmp_path_factory):
    return collect(tiny_server, launch_for_module, tmp_path_factory.mktemp("compatibility"))


@pytest.mark.parametrize("record", RELEASES, ids=lambda path: path.stem)
def test_all_that_a_release_offered_is_still_offered(record, offered):
    if broken := facts.broken(facts.read(record), offered):
        pytest.fail("\n".join([f"Programs written against {record.stem} would break:", *broken]), pytrace=False)


def test_a_fact_of_any_kind_that_goes_is_named(offered):
    recorded = facts.read(RELEASES[0])
    one_of_each = {fact.split()[0]: fact for fact in sorted(recorded) if " requires " not in fact}
    assert set(one_of_each) == {"command", "kv_event", "metric", "output", "python", "reply", "route", "setting"}
    for fact in one_of_each.values():
        assert f"gone: {fact}" in facts.broken(recorded, offered - {fact})


def of_help(*entries):
    return set(commands.flags_in("serve", "options:\n" + "".join(f"  {entry}\n" for entry in entries)))


def of_body(*required, **properties):
    return set(inputs.fields("$", {"properties": properties, "required": required}, {}))


def of_call(function):
    return set(python_api.described("f", function))


def of_reply(**reply):
    return set(facts.shape("$", reply))


@pytest.mark.parametrize(
    ("before", "after", "report"),
    [
        (of_help("--n N  x (default: 1)"), of_help("--n N  x (default: 2)"), ["gone: serve --n default 1"]),
        (of_help("--n {a,b}"), of_help("--n {a,c}"), ["gone: serve --n choice b"]),
        (of_help("--n N  x (default: 1.0)"), of_help("--m M, --n M\n      y (default: 1)", "--new"), []),
        (of_body(a={"enum": [1, 2]}), of_body(a={"enum": [1]}), ["gone: $.a choice 2"]),
        (of_body(a={}), of_body("b", a={}, b={}), ["new: $ requires b"]),
        (of_body("a", a={"type": "integer"}), of_body(a={"type": "number"}, b={"required": ["c"]}), []),
        (of_call(lambda a=1: 0), of_call(lambda *, a=1: 0), ["gone: f(a) at position 1"]),
        (of_call(lambda a: 0), of_call(lambda a, b: 0), ["new: f requires b"]),
        (of_call(lambda a: 0), of_call(lambda a=1, b=2: 0), []),
        (of_reply(a=[{"b": 1}]), of_reply(a=[{"b": "1"}]), ["gone: $.a[].b is a number"]),
        (of_reply(a=None), of_reply(a=1, b=2), []),
    ],
)
def test_changes_that_break_programs_are_reported_and_additions_are_not(before, after, report):
    assert facts.broken(before, after) == report


def test_a_record_is_never_rewritten(tmp_path):
    facts.write(path := tmp_path / "1.0.0.txt", {"b", "a"})
    with pytest.raises(FileExistsError):
        facts.write(path, {"a"})
    assert path.read_text() == "a\nb\n"
