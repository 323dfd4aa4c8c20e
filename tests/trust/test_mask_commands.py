import pytest

from runferry.trust.masking import MAX_VALUE_BYTES, take_commands


@pytest.mark.parametrize(
    ("printed", "values"),
    [
        (b"::add-mask::token\n", ["token"]),
        (b"a\n  ::add-mask::two words \r\n::add-mask::b\n", ["two words", "b"]),
        (b" 3: ::add-mask::token\n", ["token"]),
        (b"50%\r::add-mask::one%0Atwo%25\n", ["one\ntwo%"]),
        (b"::add-mask::\n", []),
        (b"write ::add-mask::VALUE to hide it\n", []),
    ],
)
def test_a_command_starts_a_line(printed, values):
    assert take_commands(printed).values == values


def test_no_part_of_a_value_is_let_through_wherever_the_output_is_cut():
    printed = b"before\n::add-mask::token\n::after"
    for cut in range(len(printed)):
        first = take_commands(printed[:cut])
        second = take_commands(first.withheld + printed[cut:], is_last=True)
        assert first.output + second.output == b"before\n::add-mask::***\n::after"
        assert first.values + second.values == ["token"]


def test_an_endless_command_is_bounded():
    found = take_commands(b"::add-mask::" + b"x" * 10 * MAX_VALUE_BYTES)
    assert (found.output, len(found.withheld) < 2 * MAX_VALUE_BYTES) == (b"", True)
