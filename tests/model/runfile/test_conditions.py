"""`if` with a lookup, as it is settled when the request is planned."""

import pytest

from tests.support.run_files import plan_of, refusal, with_job


def job(condition, value):
    [spec] = plan_of(with_job(f"run: make\nif: {condition}"), vars={"FULL": value}).jobs
    return spec


@pytest.mark.parametrize(
    ("condition", "value", "left_out"),
    [
        ("${{ vars.FULL }}", "true", None),
        ("${{ vars.FULL }}", "false", "Left out by 'if', since vars.FULL is false"),
        ("vars.FULL", "False\n", "Left out by 'if', since vars.FULL is false"),
        ("${{ !vars.FULL }}", "false", None),
        ("${{ ! vars.FULL }}", "TRUE", "Left out by 'if', since vars.FULL is true"),
        ("'!vars.FULL'", "true", "Left out by 'if', since vars.FULL is true"),
        ("true", "", None),
        ("${{ false }}", "", "Its 'if' is false"),
    ],
)
def test_a_lookup_decides_whether_the_job_runs(condition, value, left_out):
    spec = job(condition, value)
    assert (spec.left_out, spec.condition, spec.run and spec.run.text) == (
        left_out,
        "success",
        None if left_out else "make",
    )


@pytest.mark.parametrize(
    ("condition", "value", "cause"),
    [
        ("${{ vars.FULL }}", "yes", "needs true or false, but vars.FULL is 'yes'"),
        ("${{ vars.FULL }}", "", "needs true or false, but vars.FULL is ''"),
        ("${{ vars.FULL }}", "always", "vars.FULL is always. Write `if: always`"),
        ("${{ vars.FULL }}", "${{ vars.FULL }}", "needs true or false"),
        ("${{ vars.FUL }}", "true", "Did you mean 'vars.FULL'?"),
        ("${{ vars.FULL == 'true' }}", "true", "looked up, not evaluated"),
        ("${{ !!vars.FULL }}", "true", "looked up, not evaluated"),
        ("vars.FULL && always()", "true", "or one lookup"),
    ],
)
def test_any_other_value_is_an_error(condition, value, cause):
    message = refusal(with_job(f"run: make\nif: {condition}"), vars={"FULL": value})
    assert message.startswith("ci/run.yml:4: ")
    assert cause in message


def test_each_job_of_a_matrix_is_decided_on_its_own():
    keys = "run: x\nif: ${{ !matrix.slow }}\nmatrix: {n: [1, 2, 3], include: [{n: 1, slow: true}, {n: 2, slow: false}]}"
    assert [bool(spec.left_out) for spec in plan_of(with_job(keys)).jobs] == [True, False, False]


def test_what_needs_a_success_downstream_is_left_out_too():
    text = """
        jobs:
          last: {run: x, needs: tidy, secrets: TOKEN}
          tidy: {run: x, needs: soak, if: always}
          soak: {run: x, if: false}
    """
    last, tidy, _ = plan_of(text).jobs
    assert (last.left_out, last.secrets, last.checkout) == ("It needs soak, which is skipped", (), None)
    assert (tidy.left_out, tidy.run.text) == (None, "x")


def test_a_job_that_is_left_out_is_still_checked():
    assert "'nodes' must be a whole number" in refusal(with_job("run: x\nif: false\nnodes: many"))
