"""`runferry drain`."""

import math
from typing import Annotated

import typer

from runferry.cli.options import OperatorConfig, check_target
from runferry.errors import InputError, UnavailableError
from runferry.operator.ordering import give, wait_for, wait_until_taken
from runferry.operator.places import load_config_in_use
from runferry.operator.reading import Reader, open_reader
from runferry.results.wording import plural
from runferry.store.control import DRAIN, REASON_CHARACTERS, Control, drain_order


def command(
    target: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Hold only this target's jobs, and keep taking requests."),
    ] = None,
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="With --target: what the jobs' checks show.")
    ] = "",
    undo: Annotated[bool, typer.Option("--undo", help="Lift the drain.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return once every verdict is on GitHub, or the target is empty.")
    ] = False,
    config: OperatorConfig = None,
) -> None:
    """Take no new request, or submit no job to one target. What has begun runs to its end.

    It lasts over restarts, until --undo.

    Example: runferry drain --target dgx --reason "Firmware update until 14:00" --wait
    """
    if undo and wait:
        raise InputError("--undo has nothing to --wait for.")
    if reason and (undo or target is None):
        raise InputError("--reason goes with --target, and not with --undo.")
    if len(reason) > REASON_CHARACTERS or not reason.isprintable():
        raise InputError(f"--reason takes one line of at most {REASON_CHARACTERS} characters.")
    settings = load_config_in_use(config)
    control = Control(settings.state_dir)
    if target is not None:
        check_target(target, [*settings.targets, *control.drained_targets()])
    order = DRAIN if target is None else drain_order(target)
    was_drained = order in control.orders()
    if undo:
        control.take_back(order)
    else:
        give(control, order, reason)

    def is_taken() -> bool:
        health = control.running_daemon()
        if health is None:
            return False
        return (target in health.drained_targets if target else DRAIN in health.holds) != undo

    wait_until_taken(control, is_taken)
    if undo:
        _say_lifted(control, target or "the daemon", was_drained)
        return
    with open_reader(settings.state_dir) as reader:
        _follow(control, reader, target, wait)


def _say_lifted(control: Control, subject: str, was_drained: bool) -> None:
    print(f"The drain of {subject} is lifted." if was_drained else f"There was no drain of {subject}.")
    if DRAIN in control.orders():
        print("The daemon stays drained, until: runferry drain --undo")
    for name in sorted(control.drained_targets()):
        print(f"{name} stays drained, until: runferry drain --target {name} --undo")


def _follow(control: Control, reader: Reader, target: str | None, wait: bool) -> None:
    def is_drained(latest: Reader) -> bool:
        return not (latest.count_jobs_on(target) if target else latest.has_work_left())

    if target:
        left, undo = reader.count_jobs_on(target), f"submit jobs again: runferry drain --target {target}"
    else:
        left, undo = reader.unfinished_jobs(), "take requests again: runferry drain"
    print(f"Draining, with {plural(left, 'job')} left. To {undo} --undo", flush=True)
    if wait:
        if not wait_for(control, lambda: reader.ask_again(is_drained), math.inf):
            raise UnavailableError("Work is left, and the daemon is not running.")
        print("Drained: no job is left.")
