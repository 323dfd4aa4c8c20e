"""Which of squeue's rows are children, and how many GPUs each holds."""

import pytest

from runferry.targets.batch.children import with_children
from runferry.targets.interface import Observation
from runferry.targets.slurm.children.rows import as_child, by_parent
from runferry.targets.slurm.states.output import SEPARATOR, read_squeue

PREFIX = "rf-0123abcd-"
MARK = f"{PREFIX}job-1"
FOLDER = f"/ci/rf-0123abcd/attempts/{MARK}"


def row(job="7", name="train", folder="/home", comment="(null)", resources=("cpu=2", "N/A", "N/A")):
    own = f"{job}|RUNNING|0|100|200|n[1-2]|0|N/A|{name}|(null)|None"
    return read_squeue("JOBID|STATE\n" + SEPARATOR.join([own, "90", "2", folder, comment, *resources]))[0]


@pytest.mark.parametrize(
    ("keys", "is_child"),
    [
        ({"comment": f"a|b; runferry parent={FOLDER}"}, True),
        ({"folder": f"{FOLDER}/work"}, True),
        ({"folder": f"{FOLDER}/work.1/deep"}, True),
        ({"folder": f"{FOLDER}/work", "comment": f"runferry parent={FOLDER}0"}, False),
        ({"folder": f"{FOLDER}/work", "name": f"{PREFIX}other-1"}, False),
        ({"folder": f"{FOLDER}0/work"}, False),
        ({"folder": FOLDER}, False),
        ({"comment": f"about {FOLDER}"}, False),
    ],
)
def test_a_child_names_its_parent_or_works_in_its_workspace(keys, is_child):
    assert (MARK in by_parent([row(**keys)], PREFIX)) == is_child


def test_children_of_one_second_are_listed_in_the_order_of_their_numbers():
    ids = ["999", "1000_2", "1000_10", "1001"]
    children = [as_child(row(job), 150) for job in reversed(ids)]
    seen = with_children(None, Observation("running", "RUNNING"), children, 150)
    assert [child.id for child in seen.children] == ids


def test_all_components_of_a_heterogeneous_child_count():
    rows = [row("7+0", comment=f"runferry parent={FOLDER}"), row("7+1")]
    assert [each.row for each in by_parent(rows, PREFIX)[MARK]] == rows


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        (("cpu=4,gres/gpu:h100=4,gres/gpu=6,mem=4M", "N/A", "N/A"), 6),
        (("cpu=4", "gres:gpu:h100:3", "N/A"), 6),
        (("cpu=4", "gres/gpu:2", "N/A"), 4),
        (("cpu=4", "N/A", "gres/gpu=5"), 5),
        (("cpu=4,gres/gpumem=9", "N/A", "N/A"), 0),
    ],
)
def test_gpus_are_counted_also_where_accounting_does_not_track_them(resources, gpus):
    assert as_child(row(resources=resources), 150).gpus == gpus
