import pytest

from runferry.errors import InputError
from runferry.model.common.expressions import substitute

VALUES = {"vars.IMAGE": "jax", "vars.TRICK": "${{ vars.IMAGE }} \\1", "vars.BIG": "x" * 100_000}


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("${{ vars.IMAGE }}:${{vars.IMAGE}}", "jax:jax"),
        ("$VAR $(VAR) ${VAR} {{ .Go }} }}", "$VAR $(VAR) ${VAR} {{ .Go }} }}"),
        ("${{ vars.TRICK }}", "${{ vars.IMAGE }} \\1"),
        ("${{ '${{' }} vars.IMAGE }}", "${{ vars.IMAGE }}"),
    ],
)
def test_names_are_looked_up_once(text, result):
    assert substitute(text, VALUES, "f:1") == result


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${{ vars.IMGAE }}", "Did you mean 'vars.IMAGE'?"),
        ("${{ vars.image }}", "Did you mean 'vars.IMAGE'?"),
        ("${{ vars.IMAGE || 'x' }}", "looked up, not evaluated"),
        ("${{ }}", "looked up, not evaluated"),
        ("${{ vars.IMAGE }", "lacks its closing"),
        ("${{ secrets.TOKEN }}", "under the job's `secrets`"),
        ("${{ vars.BIG }}" * 11, "limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_expression_is_refused(text, cause):
    with pytest.raises(InputError, match=r"^f:1: ") as caught:
        substitute(text, VALUES, "f:1")
    assert cause in str(caught.value)
