import pytest

from tests.support.run_files import plan_of, refusal, with_job


def jobs(matrix, keys="", **options):
    return plan_of(with_job(f"run: make\nmatrix: {matrix}\n{keys}"), **options).jobs


@pytest.mark.parametrize(
    ("matrix", "names"),
    [
        ("{n: [1, 2], t: [x, y]}", ["1, x", "1, y", "2, x", "2, y"]),
        ("{n: 3.10}", ["3.10"]),
        ("{n: [3.1, 3.10], exclude: {n: 3.1}}", ["3.10"]),
        ("{n: [1, 2], t: [x, y], exclude: [{n: 1}, {n: '2', t: Y}]}", ["2, x"]),
        ("{n: [1, 2], exclude: {n: 1}, include: {n: 1, t: x}}", ["2", "1, x"]),
        ("{n: [2, 8], t: [x], include: [{t: y, n: 8}]}", ["2, x", "8, x", "y, 8"]),
        ("{n: [1, 2], include: {n: 1, extra: e}}", ["1", "2"]),
        ("{include: [{n: 1}, {t: x}]}", ["1", "x"]),
        ("{g: [{kind: h100, n: 8}, {kind: a100, n: 4}], exclude: {g: {n: 4}}}", ["h100, 8"]),
        ("{l: [[1, 2], [2, 1]], exclude: {l: [1]}}", ["2, 1"]),
    ],
)
def test_a_matrix_makes_the_jobs_that_actions_would(matrix, names):
    assert [job.name for job in jobs(matrix)] == [f"a ({name})" for name in names]


def test_include_extends_originals_and_never_the_jobs_that_it_added():
    include = "[{qos: low}, {qos: high, gpus: 8}, {arch: arm, big: true}, {arch: ppc}, {arch: ppc, gpus: 8}]"
    assert [job.matrix for job in jobs(f"{{arch: [x86, arm], gpus: [1, 8], include: {include}}}")] == [
        {"arch": "x86", "gpus": 1, "qos": "low"},
        {"arch": "x86", "gpus": 8, "qos": "high"},
        {"arch": "arm", "gpus": 1, "qos": "low", "big": True},
        {"arch": "arm", "gpus": 8, "qos": "high", "big": True},
        {"arch": "ppc"},
        {"arch": "ppc", "gpus": 8},
    ]


def test_matrix_values_fill_numbers_booleans_and_lists():
    keys = "nodes: ${{ matrix.c.n }}\ncontinue-on-error: ${{ matrix.c.soft }}\nlogs: ${{ matrix.c.logs }}"
    [job] = jobs("{c: {n: 2, soft: true, logs: [x, y]}}", keys)
    assert (job.nodes, job.continue_on_error, job.logs) == (2, True, ("x", "y"))


def test_a_value_that_only_other_jobs_have_is_empty_or_leaves_its_key_out():
    keys = "nodes: ${{ matrix.n }}\nenv: {A: '${{ matrix.n }}'}\nslurm: {qos: '${{ matrix.n }}'}"
    first, second = jobs("{t: [x, y], include: {t: y, n: 4}}", keys)
    assert (first.nodes, first.env["A"], first.slurm, "MATRIX_N" in first.env) == (None, "", {}, False)
    assert (second.nodes, second.env["A"], second.slurm) == (4, "4", {"qos": "4"})


def test_a_var_in_a_matrix_is_looked_up_only_once():
    trick = "${{ github.ref }}"
    [job] = jobs("{l: [['${{ vars.V }}']]}", "logs: ${{ matrix.l }}", vars={"V": trick})
    assert job.logs == (trick,)


def test_the_largest_matrix_is_allowed():
    ten = list(range(10))
    made = jobs(f"{{a: {ten}, b: {ten}, c: {ten}}}", "fail-fast: false\nmax-parallel: 3")
    assert len({job.id for job in made}) == len({job.slug for job in made}) == 1000
    assert {(job.key, job.fail_fast, job.max_parallel) for job in made} == {("a", False, 3)}


HUGE = ", ".join(f"k{n}: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]" for n in range(40))


@pytest.mark.parametrize(
    ("matrix", "keys", "cause"),
    [
        ("[1, 2]", "", "takes a mapping"),
        ("{}", "", "no combination left"),
        ("{n: []}", "", "'n' has no values"),
        ("{n: }", "", "'n' has no values"),
        ("{n: 1, exclude: {n: 1}}", "", "no combination left"),
        ("{gpus: 1, exclude: {gpu: 1}}", "", "Did you mean 'gpus'?"),
        ("{n: 1, include: [{}]}", "", "is empty"),
        ("{n: 1, include: [x]}", "", "takes a mapping"),
        ("{a.b: 1}", "", "letters, digits"),
        ("{a-b: 1, a_b: 2}", "", "both be the variable 'MATRIX_A_B'"),
        ("{gpus: 1}", "nodes: ${{ matrix.gpu }}", "Did you mean 'matrix.gpus'?"),
        ("{n: [two]}", "nodes: ${{ matrix.n }}", "but is 'two'"),
        ("{g: {n: 1}}", "image: x${{ matrix.g }}", "is a list or mapping"),
        (f"{{{HUGE}}}", "", "limit is 1,000 jobs"),
        (f"{{{HUGE}, exclude: {{k0: 1}}}}", "", "before 'exclude'"),
        (f"{{n: {list(range(1000))}, include: {{n: x}}}}", "", "makes 1,001 jobs"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_matrix_is_refused(matrix, keys, cause):
    assert cause in refusal(with_job(f"run: make\nmatrix: {matrix}\n{keys}"))


def test_the_limit_on_jobs_counts_all_matrices():
    text = f"jobs:\n  a: &a {{run: x, matrix: {{n: {list(range(501))}}}}}\n  b: *a\n"
    assert refusal(text).startswith("ci/run.yml:3: this makes 1,002 jobs so far")


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("script: big", {"files": {"big": "x" * 200_000}}),
        ("run: x", {"vars": {"A": "x" * 100_000, "B": "x" * 100_000}}),
    ],
)
def test_a_small_file_cannot_expand_to_a_huge_plan(keys, options):
    assert "past the limit of 32 MiB" in refusal(
        with_job(f"{keys}\nmatrix: {{n: {list(range(200))}}}"), **options
    )


def test_many_excludes_may_leave_a_few_of_a_large_product():
    keys = "abcdefghi"
    excludes = [
        f"{{{one}: {x}, {other}: {y}}}"
        for one, other in zip("abdegh", "bcefhi", strict=True)
        for x in range(3)
        for y in range(3)
        if x != y
    ]
    axes = ", ".join(f"{key}: [0, 1, 2]" for key in keys)
    plan = plan_of(f"jobs: {{a: {{run: x, matrix: {{{axes}, exclude: [{', '.join(excludes)}]}}}}}}")
    assert len(plan.jobs) == 27
    assert list(plan.jobs[5].matrix.values()) == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def from_var(matrix, value):
    return plan_of(with_job(f"run: x\nmatrix: {matrix}"), vars={"LIST": value}).jobs


@pytest.mark.parametrize("lookup", ["${{ vars.LIST }}", "${{ fromJSON(vars.LIST) }}"])
def test_a_var_that_holds_a_json_list_gives_a_key_its_values(lookup):
    jobs = from_var(f"{{n: '{lookup}'}}", '\t[3.10, "8", 8, "${{ github.sha }}", {"gpus": true}]\r\n')
    assert [job.matrix["n"] for job in jobs] == ["3.10", "8", 8, "${{ github.sha }}", {"gpus": True}]


def test_a_var_can_hold_the_whole_list_of_jobs():
    jobs = from_var("{include: '${{ vars.LIST }}'}", '[{"model": "a", "nodes": 1}, {"model": "b"}]')
    assert [job.name for job in jobs] == ["a (a, 1)", "a (b)"]


@pytest.mark.parametrize(
    ("values", "value"), [("'${{ vars.LIST }}'", "a, b"), ("['${{ vars.LIST }}']", "[1, 2]")]
)
def test_any_other_var_is_one_value(values, value):
    assert [job.matrix["n"] for job in from_var(f"{{n: {values}}}", value)] == [value]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[a, b]", "vars.LIST must hold a JSON list"),
        ("[1, 2", "must hold a JSON list"),
        ("[]", "has no values"),
        ('["\\u0000"]', "not text"),
        ('[{"\\ud800": 1}]', "not text"),
        ("[" * 40 + "]" * 40, "limit of 32 levels"),
        ("[" * 50_000, "must hold a JSON list"),
        (str(list(range(1001))), "limit is 1,000 jobs"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_list_in_a_var_is_refused(value, cause):
    message = refusal(with_job("run: x\nmatrix: {n: '${{ vars.LIST }}'}"), vars={"LIST": value})
    assert message.startswith("ci/run.yml:4: ")
    assert cause in message
