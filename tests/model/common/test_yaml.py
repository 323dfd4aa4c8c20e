import pytest

from runferry.errors import InputError
from runferry.model.common.yaml import MAX_BYTES, MAX_DEPTH, read_documents, to_data


def data(text):
    return [to_data(document) for document in read_documents(text, "f.yml")]


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("8", 8),
        ("0.5", 0.5),
        ("true", True),
        ("~", None),
        ("", None),
        ("3.10", "3.10"),
        ("007", "007"),
        ("1e3", "1e3"),
        ("-0", "-0"),
        ("no", "no"),
        ("12:30:00", "12:30:00"),
        ("2026-12-25", "2026-12-25"),
        ("'8'", "8"),
        ("!!str 8", "8"),
        ("9" * 5000, "9" * 5000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_scalar_keeps_its_spelling(typed, value):
    [document] = data(f"k: {typed}\n")
    assert document == {"k": value}
    assert type(document["k"]) is type(value)


def test_empty_documents_are_dropped():
    assert data("---\n---\na: 1\n---\n# nothing\n---\nb: 2") == [{"a": 1}, {"b": 2}]


def test_a_merge_key_fills_in_what_is_not_given():
    [document] = data("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}")
    assert document["c"] == {"x": 3, "y": 1, "z": 2}


def test_aliased_data_is_not_shared():
    [document] = data("a: &a [1]\nb: *a")
    document["a"].append(2)
    assert document["b"] == [1]


def test_values_know_their_lines():
    [top] = read_documents("a:\n\n\nb: |\n  x\nc:\n  - 1\n", "f.yml")
    assert {key: node.line for key, node in top.entries.items()} == {"a": 1, "b": 5, "c": 7}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
LONG_ALIASES = f"a: &a {'x' * 50_000}\nb: [{'*a, ' * 100}]"
DEEP_ALIASES = "a0: &a0 x\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "start", "cause"),
    [
        ("a: 1\nb: 2\na: 3", "f.yml:3:", "'a' is given twice; the first is in line 1"),
        ("a: 1\n'a': 2", "f.yml:2:", "given twice"),
        ("a:\n\tb: 1", "f.yml:2:", "has a tab"),
        ("a:\xa01\nb: 2", "f.yml:2:", "Line 1 has a no-break space"),
        ("```yaml\na: 1\n```", "f.yml:1:", "Markdown fence"),
        ("a: 1\nb: [${{ x }}]", "f.yml:2:", "needs quotes"),
        ("a: 'open\nb: 1\n", "f.yml:2:", "starts in line 1"),
        ("a: *.xml", "f.yml:1:", "quote it"),
        ("a: &a [*a]", "f.yml:1:", "no anchor"),
        ("a: {{ .Go }}", "f.yml:1:", "needs quotes"),
        ("a: !!python/object/apply:os.getcwd []", "f.yml:1:", "tag"),
        ("a: 1\nb: \x1b", "f.yml:2:", "U+001B"),
        ('a: "\\0"', "f.yml:1:", "NUL"),
        ('a: "\\ud800"', "f.yml:1:", "surrogate"),
        ('a: "\\UFFFFFFFF"', "f.yml:1:", "not valid YAML"),
        ("%YAML 1.7\n---\na: 1", "f.yml:1:", "not valid YAML"),
        ("a: {<<: 1}", "f.yml:1:", "takes a mapping"),
        ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), "f.yml:1:", "limit of 32 levels"),
        ("- " * 100_000, "f.yml:1:", "limit of 32 levels"),
        (DEEP_ALIASES, "f.yml:32:", "limit of 32 levels"),
        (LAUGHS, "f.yml:13:", "aliases"),
        (LONG_ALIASES, "f.yml:2:", "aliases"),
        ("#" * (MAX_BYTES + 1), "f.yml:", "limit of 256 KiB"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_bad_yaml_is_refused_with_its_line_and_cause(text, start, cause):
    with pytest.raises(InputError) as caught:
        data(text)
    assert str(caught.value).startswith(start)
    assert cause in str(caught.value)
