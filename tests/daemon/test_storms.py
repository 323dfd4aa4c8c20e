"""The guarantees hold in seeded storms, and a storm notices when one's mechanism is taken out."""

import pytest

from runferry.daemon.attempts import logs, staging, submit
from runferry.daemon.attempts.recovery import Recovery
from runferry.daemon.cleanup import sweep
from runferry.daemon.core import transitions
from runferry.daemon.report import writer
from runferry.daemon.scheduling import dispatch
from runferry.followup import shared_name
from runferry.model.data.tree import Tree
from runferry.model.rules import allocations, locks, passes, progress, retries
from runferry.store import record
from runferry.targets.batch import children, steps
from runferry.targets.interface import TOO_LATE, Deferred
from runferry.trust import approval
from runferry.trust.masking import Masker
from tests.support.simulation import storm
from tests.support.simulation.allocations import has_allocations, use_slurm
from tests.support.simulation.children import has_children
from tests.support.simulation.guarantees import BrokenError
from tests.support.simulation.locks import has_locks
from tests.support.simulation.names import has_names
from tests.support.simulation.reruns import has_reruns
from tests.support.simulation.restores import has_restore
from tests.support.simulation.reuse import has_reuse
from tests.support.simulation.storm import has_fork, has_race, run_seed
from tests.support.simulation.world import simulated


@pytest.mark.parametrize("seed", range(7))
def test_the_guarantees_hold(seed):
    assert run_seed(seed), "no fault struck"


@simulated
async def test_a_step_that_is_lost_on_an_unhealthy_node_does_not_run_again(world):
    use_slurm(world)
    world.cluster.unhealthy = {"n1"}
    world.start()
    posted = await world.post({"a": {"allocation": "gpu", "SECONDS": 60}}, top={"allocations": {"gpu": {}}})
    await world.until(lambda: len(world.logged("job.started")) == 2)
    allocation, step = world.cluster.runs
    allocation.fail_now()
    allocation.fate = "vanish"

    job = (await posted.ended()).jobs["a"]
    assert (step.fate, job.cause, job.attempts) == ("unhealthy", "lost", 1)


def test_a_seed_replays_exactly():
    first, second = [], []
    assert run_seed(3, first) == run_seed(3, second)
    assert first == second


async def _assume_never_submitted(self, unsettled):
    for job, handle in unsettled:
        await self._take(job, handle.attempt, Deferred("?"))


async def _assume_no_doubt(self, sheet):
    return True


def _forget_the_cursor(original):
    def load(self, *arguments):
        original(self, *arguments)
        for job in self.jobs():
            for attempt in job.attempts:
                attempt.log_cursor = {}

    return load


async def _yes(*_):
    return True


async def _never(*_):
    pass


def _done_at_once(context, job, outcome):
    transitions.abandon_job(context, job, outcome)


def _unmasked(original):
    return lambda *arguments: original(*arguments[:-1], Masker([]))


MUTATIONS = {
    "no look for a lost check": ("once", writer.CheckWriter, "_settle_unanswered", _assume_no_doubt),
    "tests are ignored": ("no false green", progress, "job_verdict", lambda outcome, findings: outcome),
    "a failed write is dropped": ("a verdict always arrives", writer.CheckWriter, "_retry", lambda *_: None),
    "no sweep": ("nothing outlives its run", sweep, "run", _never),
    "the sweep ignores the record": ("nothing outlives its run", sweep, "_is_accounted_for", lambda *_: False),
    "a cancel is not confirmed": ("nothing outlives its run", dispatch, "stop_job", _done_at_once),
    "the cursor is not stored": (
        "a restart disturbs nothing", record.Record, "__init__", _forget_the_cursor(record.Record.__init__),
    ),
    "no masking": ("only its own", logs, "_append", _unmasked(logs._append)),
}  # fmt: skip
APPROVAL_MUTATIONS = {
    "anyone may approve": ("no unapproved commit runs", approval, "can_write", _yes),
    "an edit is overlooked": (
        "no unapproved commit runs", approval, "_commit_approved_by", lambda comment, _: comment["body"].split()[-1],
    ),
}  # fmt: skip


def _broken_guarantees(seeds=(0, 9, 8, *range(10, 60))):  # the first few catch most, which keeps this quick
    for seed in seeds:
        try:
            run_seed(seed)
        except BrokenError as error:
            yield error.guarantee


@pytest.mark.slow
@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_missing_mechanism_is_caught(mutation, monkeypatch):
    guarantee, *patch = MUTATIONS[mutation]
    monkeypatch.setattr(*patch)
    assert guarantee in _broken_guarantees()


@pytest.mark.slow
def test_a_submit_that_is_repeated_without_a_look_for_its_mark_is_caught(monkeypatch):
    monkeypatch.setattr(storm, "RATES", {"submit-timeout": 1})
    monkeypatch.setattr(submit.Submitter, "_find", _assume_never_submitted)
    assert "once" in _broken_guarantees()


@pytest.mark.slow
@pytest.mark.parametrize("mutation", APPROVAL_MUTATIONS)
def test_a_missing_check_of_an_approval_is_caught(mutation, monkeypatch):
    guarantee, *patch = APPROVAL_MUTATIONS[mutation]
    monkeypatch.setattr(*patch)
    assert guarantee in _broken_guarantees(filter(has_fork, range(150)))


NAME_MUTATIONS = {
    "every request keeps the name": ("new_labels", lambda namesakes: ()),
    "no holder waits for another": ("holders_of_name", lambda namesakes: []),
}


@pytest.mark.slow
@pytest.mark.parametrize("mutation", NAME_MUTATIONS)
def test_a_required_check_that_hides_a_red_is_caught(mutation, monkeypatch):
    monkeypatch.setattr(shared_name, *NAME_MUTATIONS[mutation])
    assert "no false green" in _broken_guarantees(filter(has_names, range(150)))


RERUN_MUTATIONS = {
    "no input ever differs": (passes, "first_difference", lambda now, then: None),
    "a pass outlives a new run upstream": (passes, "conflicts", lambda needs, found: ()),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("mutation", RERUN_MUTATIONS)
def test_a_pass_that_is_carried_to_other_code_is_caught(mutation, monkeypatch):
    monkeypatch.setattr(*RERUN_MUTATIONS[mutation])
    assert "no pass is carried to other code" in _broken_guarantees(filter(has_reruns, range(150)))


@pytest.mark.slow
def test_a_pass_that_is_reused_on_other_files_is_caught(monkeypatch):
    monkeypatch.setattr(Tree, "covering", lambda tree, globs: [])
    assert "no pass is carried to other code" in _broken_guarantees(filter(has_reuse, range(150)))


@pytest.mark.slow
def test_a_job_that_starts_without_its_download_is_caught(monkeypatch):
    monkeypatch.setattr(staging.Sources, "givers", lambda self, job: [])
    assert "a job gets what its needs made" in _broken_guarantees(filter(has_reruns, range(40)))


@pytest.mark.slow
def test_a_lock_that_forgets_its_holder_is_caught(monkeypatch):
    hand_out = locks.hand_out
    monkeypatch.setattr(locks, "hand_out", lambda wanting, requests: hand_out(wanting, []))
    assert "one holder of a lock" in _broken_guarantees(filter(has_locks, range(40)))


@pytest.mark.slow
def test_a_go_ahead_that_is_wrongly_taken_for_late_is_caught(monkeypatch):
    settle = submit.Submitter._settle

    async def too_late(self, handles):
        first = [
            each for each in handles if each.attempt.native_id and each.mark.rpartition("-")[2][0] == "1"
        ]
        return await settle(self, handles) | {each.mark: TOO_LATE for each in first}

    monkeypatch.setattr(submit.Submitter, "_settle", too_late)
    assert "once" in _broken_guarantees(filter(has_race, range(150)))


ALLOCATION_MUTATIONS = {
    "it is never given back": ("nothing outlives its run", lambda *_: True),
    "it is given back under its steps": (
        "a verdict always arrives", lambda _, held, steps, __: any(job.stage == "ready" for job in steps),
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("mutation", ALLOCATION_MUTATIONS)
def test_an_allocation_that_is_held_too_long_or_too_briefly_is_caught(mutation, monkeypatch):
    guarantee, is_needed = ALLOCATION_MUTATIONS[mutation]
    monkeypatch.setattr(allocations, "is_needed", is_needed)
    assert guarantee in _broken_guarantees(filter(has_allocations, range(60)))


@pytest.mark.slow
def test_a_second_go_ahead_is_a_change_of_phase_that_the_table_lacks(monkeypatch):
    monkeypatch.setattr(transitions, "_withdraw_candidates", lambda job: None)
    with pytest.raises(AssertionError, match=r"cannot go from \w+ to submitting"):
        list(_broken_guarantees(filter(has_race, range(150))))


@pytest.mark.slow
def test_a_mutation_that_only_crashes_a_loop_does_not_count_as_caught(monkeypatch):
    monkeypatch.setattr(allocations, "is_needed", lambda: False)
    with pytest.raises(AssertionError, match="TypeError"):
        next(_broken_guarantees(filter(has_allocations, range(60))))


@pytest.mark.slow
def test_a_restore_that_is_overlooked_is_caught(monkeypatch):
    monkeypatch.setattr(Recovery, "_add_found", lambda *_: False)
    assert "once" in _broken_guarantees(filter(has_restore, range(150)))


CHILD_MUTATIONS = {
    "a job ends with its script": (
        "nothing outlives its run",
        "with_children",
        lambda _, script, *__: script,
    ),
    "no child counts": ("no false green", "_outlives", lambda *_: False),
    "every child counts": ("a verdict always arrives", "_outlives", lambda *_: True),
}


@pytest.mark.slow
@pytest.mark.parametrize("mutation", CHILD_MUTATIONS)
def test_a_wrong_rule_for_children_is_caught(mutation, monkeypatch):
    guarantee, *patch = CHILD_MUTATIONS[mutation]
    monkeypatch.setattr(storm, "RATES", {})
    monkeypatch.setattr(children, *patch)
    assert guarantee in _broken_guarantees(filter(has_children, range(90)))


STEP_MUTATIONS = {
    "retries is overlooked": (
        "retries holds", retries, "has_retry_left", lambda job: len(job.attempts) < 6,
    ),
    "a grace time is overlooked": (
        "no false green", steps, "_is_own", lambda end, markers, allocation: not end.stopped,
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("mutation", STEP_MUTATIONS)
def test_a_wrong_rule_for_steps_is_caught(mutation, monkeypatch):
    guarantee, *patch = STEP_MUTATIONS[mutation]
    monkeypatch.setattr(storm, "RATES", {"preempt": 1})
    monkeypatch.setattr(*patch)
    assert guarantee in _broken_guarantees(filter(has_allocations, range(90)))
