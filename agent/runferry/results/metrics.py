"""Holds a job's metrics against the baseline in its repository."""

import copy
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isclose, isfinite
from pathlib import Path

from pydantic import JsonValue

from runferry.errors import InputError
from runferry.model.common.wording import Problems
from runferry.model.data.outcome import Measurement
from runferry.model.data.plan import Gate, MetricsSpec, Plan
from runferry.results.metrics_files import Place, Series, find, numbers, parse_baseline, read_metrics

AGGREGATES: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.mean,
    "median": statistics.median,
    "last": lambda values: values[-1],
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Judgement:
    """The result of all of a job's gates. With a `problem`, the job fails."""

    measurements: tuple[Measurement, ...] = ()  # one for each gate, in order
    new_baseline: dict[str, JsonValue] | None = None
    problem: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Expectation:
    """What the baseline says of one gate."""

    values: Sequence[float] = ()
    per_step: bool = False
    steps: Sequence[int] = ()  # where the baseline names them
    problem: str | None = None


@dataclass(frozen=True)
class Comparison:
    """The result of one gate in one run."""

    value: float | None = None
    problem: str | None = None
    replacement: JsonValue = None  # for the new baseline


def trend_key(gate: Gate) -> str:
    """Gates with the same key measure the same thing, so their values are comparable over runs."""
    return f"{gate.aggregate} {gate.skip_steps} {gate.tag}"


def check_baselines(plan: Plan) -> None:
    """Refuse a baseline with which its job could not pass, before the job has cost anything."""
    problems = Problems()
    for spec, where in {job.metrics: job.where for job in plan.jobs if job.metrics}.items():
        try:
            baseline = parse_baseline(spec.baseline.text)
        except ValueError as error:
            problems.add(InputError(f"{where}: cannot read the baseline {spec.baseline.path}: {error}."))
            continue
        for gate in spec.gates if baseline else ():  # an empty one asks for a first run, which records one
            if problem := _expectation(gate, baseline, spec.baseline.path).problem:
                advice = "To record a new baseline, make the file hold only {}."
                problems.add(InputError(f"{where}: the baseline cannot be used: {problem}. {advice}"))
    problems.raise_any()


def judge_metrics(
    spec: MetricsSpec, files: Mapping[str, Path], earlier: Mapping[str, Sequence[float]] | None = None
) -> Judgement:
    """`files` maps workspace paths to local files, and `earlier` maps `trend_key` to older values."""
    try:
        baseline = parse_baseline(spec.baseline.text)
    except ValueError as error:
        return Judgement(problem=f"Cannot read the baseline {spec.baseline.path}: {error}")
    readings = read_metrics(files, {gate.tag for gate in spec.gates})
    problems = [*readings.problems] if files else [f"No metrics file matches {', '.join(spec.files)}"]
    new_baseline = copy.deepcopy(baseline)
    measurements = []
    for gate in spec.gates:
        expected = _expectation(gate, baseline, spec.baseline.path)
        result = _worst_run(gate, expected, readings.tags[gate.tag])
        if result.replacement is not None:
            _replace(new_baseline, gate.baseline_key, result.replacement)
        problem = result.problem or expected.problem
        if problem:
            problems.append(f"{gate.tag}: {problem}")
        reference = expected.values[gate.skip_steps :] if expected.per_step else expected.values
        measurements.append(
            Measurement(
                tag=gate.tag,
                better=gate.better,
                baseline=AGGREGATES[gate.aggregate](reference) if reference else None,
                value=result.value,
                problem=problem,
                trend=tuple((earlier or {}).get(trend_key(gate), ())),
            )
        )
    complete = not readings.problems and all(each.value is not None for each in measurements)
    return Judgement(
        tuple(measurements), new_baseline if complete else None, _headline(problems), tuple(readings.notes)
    )


def _headline(problems: Sequence[str]) -> str | None:
    if len(problems) > 1:
        return f"{problems[0]} (and {len(problems) - 1} more)"
    return problems[0] if problems else None


def _places(baseline: dict[str, JsonValue], name: str) -> list[Place]:
    return sorted(find(baseline, name), key=lambda place: place.step or 0)


def _replace(baseline: dict[str, JsonValue], name: str, new: JsonValue) -> None:
    places = _places(baseline, name) or [Place(baseline, name)]
    values = new if isinstance(new, list) and places[0].step is not None else [new] * len(places)
    # A mapping keeps its steps, however many were logged.
    for place, value in zip(places, values, strict=False):
        place.holder[place.key] = value


def _expectation(gate: Gate, baseline: dict[str, JsonValue], path: str) -> Expectation:
    name = gate.baseline_key
    places = _places(baseline, name)
    if not places:
        return Expectation(problem=f"{path} has no key {name!r}")
    steps = [place.step for place in places if place.step is not None]
    per_step = bool(steps) or isinstance(places[0].value, list)
    try:
        values = [value for place in places for value in numbers(name, place)]
    except ValueError as error:
        return Expectation((), per_step, steps, f"in {path}, {error}")
    if not all(map(isfinite, values)):
        return Expectation((), per_step, steps, f"in {path}, {name!r} is not finite")
    if not per_step:  # there are several where the baseline is the output of a repeated benchmark
        return Expectation([AGGREGATES[gate.aggregate](values)])
    if len(values) <= gate.skip_steps:
        return Expectation((), True, steps, f"in {path}, {name!r} has no value after the warm-up")
    start, interval = places[0].holder.get("start_step"), places[0].holder.get("step_interval")
    if not steps and isinstance(start, int) and isinstance(interval, int) and interval > 0:
        return Expectation(values, True, range(start, start + interval * len(values), interval))
    return Expectation(values, True, steps)


def _worst_run(gate: Gate, expected: Expectation, runs: Mapping[str, Series]) -> Comparison:
    """A gate must hold in every run that has its tag: an average over runs could hide a slow one."""
    if not runs:
        return Comparison(problem="no file has this tag")
    results = {run: _compare(gate, expected, series) for run, series in runs.items()}

    def badness(run: str) -> tuple[bool, bool, float]:
        result = results[run]
        return result.value is None, bool(result.problem), _worse_by(gate, result.value or 0, 0)

    run = max(results, key=badness)
    worst = results[run]
    if worst.problem and len(runs) > 1:
        return Comparison(worst.value, f"{worst.problem}, in {run}", worst.replacement)
    return worst


def _compare(gate: Gate, expected: Expectation, series: Series) -> Comparison:
    logged = series.by_step()
    steps = expected.steps if series.numbered and expected.steps else sorted(logged)
    if missing := [step for step in steps if step not in logged]:
        return Comparison(problem=f"step {missing[0]} is in the baseline, but was not logged")
    judged = steps[gate.skip_steps :]
    if not judged:
        return Comparison(problem=f"no value is left after skipping {gate.skip_steps} of {len(steps)}")
    for step in sorted(logged):
        if step >= judged[0] and (odd := [value for value in logged[step] if not isfinite(value)]):
            return Comparison(problem=f"{odd[0]} at step {step}")
    # Where one value must stand for a step that has several, it is the worst of them.
    worst = {step: (min if gate.better == "higher" else max)(logged[step]) for step in steps}
    counted = (
        [worst[judged[-1]]] if gate.aggregate == "last" else [v for step in judged for v in logged[step]]
    )
    value = AGGREGATES[gate.aggregate](counted)
    if not expected.per_step:
        return Comparison(
            value, _regression(gate, value, *expected.values) if expected.values else None, value
        )
    replacement: list[JsonValue] = [worst[step] if isfinite(worst[step]) else 0 for step in steps]
    return Comparison(value, _step_regression(gate, expected, worst, steps), replacement)


def _step_regression(
    gate: Gate, expected: Expectation, series: Mapping[int, float], steps: Sequence[int]
) -> str | None:
    if expected.problem:
        return None
    if len(steps) != len(expected.values):
        return f"{len(steps)} values were logged, but the baseline has {len(expected.values)}"
    for step, reference in list(zip(steps, expected.values, strict=True))[gate.skip_steps :]:
        if problem := _regression(gate, series[step], reference):
            return f"at step {step}, {problem}"
    return None


def _worse_by(gate: Gate, value: float, reference: float) -> float:
    return reference - value if gate.better == "higher" else value - reference


def _regression(gate: Gate, value: float, reference: float) -> str | None:
    worse_by = _worse_by(gate, value, reference)
    allowed = gate.tolerance * abs(reference) if gate.relative else gate.tolerance
    if worse_by <= allowed or isclose(worse_by, allowed):
        return None
    amount = f"{worse_by / abs(reference):.1%}" if gate.relative and reference else f"{worse_by:.4g}"
    limit = f"{gate.tolerance * 100:g}%" if gate.relative else f"{gate.tolerance:g}"
    side = "below" if gate.better == "higher" else "above"
    return f"{value:.4g} is {amount} {side} the baseline of {reference:.4g} (tolerance {limit})"
