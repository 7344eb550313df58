import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_multiverse import LimitError, MultiverseError, SpecError, ToolMask
from langgraph_multiverse.records.spec_file import parse_spec, read_interventions, read_spec

CLEAN = "kind: prompt_patch\ntarget:\n  text: café\nvalue: |\n  Réponds.\n  Brièvement.\n"
plain = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        "\n\n---\n" + CLEAN.replace("prompt_patch", "Prompt-Patch").replace("kind", "Kind") + "\n\n",
        "\ufeff" + json.dumps(yaml.safe_load(CLEAN), indent="\t").replace("\n", "\r\n"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, tmp_path):
    (tmp_path / "spec").write_bytes(saved.encode())
    [read] = read_interventions(tmp_path / "spec")
    assert read.to_mapping() == {"kind": "prompt_patch", "target": {"text": "café"}, "value": "Réponds.\nBrièvement.\n"}


def test_words_dates_times_and_codes_stay_text():
    spec = parse_spec("[no, on, 12:30, 007, 2024-05-20, 1_000, 0x1F, 12e456, 1e3, -2, 0.5, true, ~]")
    assert spec.data == ["no", "on", "12:30", "007", "2024-05-20", "1_000", "0x1F", "12e456", 1e3, -2, 0.5, True, None]


def test_aliases_and_merges_work():
    spec = parse_spec("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}")
    assert spec.data["b"] == {"x": 1, "y": 3}


@settings(max_examples=300)
@given(plain, st.booleans(), st.sampled_from([None, 1, "\t"]))
def test_any_json_reads_as_json(data, escaped, indent):
    assert parse_spec(json.dumps(data, ensure_ascii=escaped, indent=indent)).data == data


@settings(max_examples=300)
@given(
    st.lists(
        st.sampled_from(
            [*"[]{}:,-?|>\"'#\n\t\0 ", "&a ", "*a", "<<: ", "!!int ", "!!map ", "!!bool ", "kind: ", "---", "1"]
        )
    )
)
def test_any_text_is_read_or_refused_with_one_of_our_errors(pieces):
    try:
        assert isinstance(read_interventions(parse_spec("".join(pieces), "f.yaml")), tuple)
    except MultiverseError as error:
        assert str(error).startswith("f.yaml")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("a: 1\nb: 2\na: 3", "f:3: 'a' is given twice, first on line 1"),
        ('{"a": 1,\n "a": 2}', "f:2: 'a' is given twice"),
        ("a:\n  - 1\n b: 2", "f:3:2: "),
        ("a: 1\nb: !!python/name:os.getcwd ''", "f:2: a spec holds plain data only"),
        ("a:\n\tb: 1", r"f:2:1: .*\n  \\tb: 1"),
        ("a: &a [*a]", "f:1: the alias"),
        ("a: 1\n---\nb: 2", "f:2:1: expected a single document"),
        ("# nothing", "f: the file is empty"),
        ("a: 1\nb: café".encode("latin-1"), "f:2: this is not UTF-8"),
        ("- kind: tool_mask\n  tool: a\n- kind: tool_msk", r"f:3: \[1\]: Unknown .* Did you mean 'tool_mask'"),
        ("kind: tool_mask\ntarget:\n  tol: a", "f:3: target.tol: .* Did you mean 'tool'"),
    ],
)
def test_an_error_gives_the_file_and_the_line(text, says):
    with pytest.raises(SpecError, match=says):
        read_interventions(parse_spec(text, "f"))


def bomb(leaf):
    return "\n".join([f"a0: &a0 {leaf}", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))])


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: bomb("[]"), "200,000 keys and values"),
        (lambda: bomb("x" * 100_000), "4 MiB"),
        (lambda: "- " * 1_000_000, "100 levels"),
        (lambda: "[" * 1_000_000, "100 levels"),
        (lambda: "[" * 101 + "]" * 101, "100 levels"),
        (lambda: "\n".join(["a0: &a0 []", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(200))]), "100 levels"),
        (lambda: "#" * (4 * 2**20 + 1), "4 MiB"),
    ],
)
def test_a_spec_past_a_limit_is_refused(make, says):
    with pytest.raises(LimitError, match=says):
        parse_spec(make())


@pytest.mark.parametrize(
    "text",
    [
        "{kind: tool_mask, tool: a}",
        "[{kind: tool_mask, tool: a}]",
        "format: 1\ninterventions: [{kind: tool_mask, tool: a}]",
    ],
)
def test_interventions_stand_alone_in_a_list_or_in_a_fix_file(text):
    assert read_interventions(parse_spec(text)) == (ToolMask(tool="a"),)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(SpecError, match=r"absent\.yaml: No such file"):
        read_spec(tmp_path / "absent.yaml")
