import json
import signal
import subprocess
import sys
from math import inf, nan

import pytest

from runferry.model.data.plan import Gate, MetricsSpec, TextFile
from runferry.results.metrics import judge_metrics, trend_key
from tests.support.events import write_events
from tests.support.lab import OUTSIDE


def gate(**changes):
    return Gate(**{"tag": "speed", "baseline_key": "speed", "better": "higher", "tolerance": 0.05} | changes)


def judge(folder, baseline, *gates, earlier=None):
    text = baseline if isinstance(baseline, str) else json.dumps(baseline)
    spec = MetricsSpec(
        files=("tb/**",), baseline=TextFile(path="base.json", text=text), gates=gates or (gate(),)
    )
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return judge_metrics(spec, files, earlier)


def steps(*values):
    return {100 * (index + 1): value for index, value in enumerate(values)}


@pytest.mark.parametrize("kind", ["scalar", "tensor"])
@pytest.mark.parametrize(
    ("values", "changes", "problem"),
    [
        ([94, 94], {}, "speed: 94 is 6.0% below the baseline of 100 (tolerance 5%)"),
        ([95, 95], {}, None),
        ([150, 150], {}, None),
        ([106], {"better": "lower"}, "speed: 106 is 6.0% above the baseline of 100 (tolerance 5%)"),
        ([50], {"better": "lower"}, None),
        ([1, 99, 99], {"skip_steps": 1}, None),
        ([nan, 99], {"skip_steps": 1}, None),
        ([99], {"skip_steps": 1}, "speed: no value is left after skipping 1 of 1"),
        ([99, nan, 99], {"aggregate": "last"}, "speed: nan at step 200"),
        ([inf], {}, "speed: inf at step 100"),
        ([1, 99, 99], {"aggregate": "median"}, None),
        ([97], {"tolerance": 2, "relative": False}, "speed: 97 is 3 below the baseline of 100 (tolerance 2)"),
        ([100], {"tag": "sped"}, "sped: no file has this tag"),
    ],
)
def test_a_gate(tmp_path, kind, values, changes, problem):
    write_events(tmp_path, {"speed": steps(*values), "other": steps(1)}, kind)
    assert judge(tmp_path, {"speed": 100}, gate(**changes)).problem == problem


@pytest.mark.parametrize(
    ("tensor", "value"),
    [
        ({"dtype": "DT_DOUBLE", "double_val": [1.5]}, 1.5),
        ({"dtype": "DT_INT64", "int64_val": [7]}, 7),
        ({"dtype": "DT_FLOAT", "tensor_content": b"\0\0\xc0\x3f"}, 1.5),
        ({"dtype": "DT_HALF", "half_val": [0x3E00]}, 1.5),
        ({"dtype": "DT_BFLOAT16", "half_val": [0x3FC0]}, 1.5),
        ({"dtype": "DT_BFLOAT16", "tensor_content": b"\xc0\x3f"}, 1.5),
        ({"dtype": "DT_FLOAT", "float_val": [1, 2]}, None),
        ({"dtype": "DT_STRING", "string_val": [b"text"]}, None),
    ],
)
def test_a_tensor_counts_if_it_is_one_number(tmp_path, tensor, value):
    write_events(tmp_path, {"speed": {1: tensor}}, "proto")
    result = judge(tmp_path, {"speed": 1})
    assert result.measurements[0].value == value
    assert value or "is not a single number" in result.problem


KILLED_WRITER = """
import resource, signal, sys
from tensorboard.summary import Writer
writer = Writer(sys.argv[1])
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)  # the kernel kills it in the middle of a record
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1001, 1001))
for step in range(1000):
    writer.add_scalar("speed", 94, step)
writer.close()
"""


def test_a_file_cut_short_by_a_kill_gives_the_values_before_the_cut(tmp_path):
    writer = subprocess.run([sys.executable, "-B", "-c", KILLED_WRITER, tmp_path], capture_output=True)
    assert writer.returncode == -signal.SIGXFSZ
    result = judge(tmp_path, {"speed": 100})
    assert result.measurements[0].value == 94
    assert "6.0% below" in result.problem
    assert "is cut short" in result.notes[0]


def test_no_cut_invents_a_value_and_no_damage_goes_unnoticed(tmp_path):
    write_events(tmp_path, {"speed": steps(100, 100)}, "scalar")
    [path] = tmp_path.iterdir()
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        assert judge(tmp_path, {"speed": 100}).measurements[0].value in (None, 100)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert "damaged" in judge(tmp_path, {"speed": 100}).problem


def test_other_files_beside_the_events_are_passed_over(tmp_path):
    write_events(tmp_path, {"speed": steps(100)})
    (tmp_path / "hparams.yaml").write_text("learning_rate: 0.001\n")
    result = judge(tmp_path, {"speed": 100})
    assert (result.problem, result.measurements[0].value) == (None, 100)
    assert "hparams.yaml" in result.notes[0]


def test_an_event_file_that_held_a_secret_says_so(tmp_path):
    write_events(tmp_path, {"s3cret": steps(1), "speed": steps(100)})
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes().replace(b"s3cret", b"***"))
    assert "a secret" in judge(tmp_path, {"speed": 100}).problem


def test_the_limit_on_values_holds_over_all_runs(tmp_path, monkeypatch):
    monkeypatch.setattr("runferry.results.metrics_files.MAX_VALUES", 3)
    write_events(tmp_path / "a", {"speed": steps(100, 100)})
    (tmp_path / "b.json").write_text('{"speed": [100, 100]}')
    assert "more than 3 values" in judge(tmp_path, {"speed": 100}).problem


def test_a_slow_run_does_not_hide_behind_a_fast_one(tmp_path):
    write_events(tmp_path / "fast", {"speed": steps(200)})
    write_events(tmp_path / "slow", {"speed": steps(90)})
    assert judge(tmp_path, {"speed": 100}).problem.endswith("(tolerance 5%), in slow")


@pytest.mark.parametrize(
    ("logged", "problem"),
    [
        (steps(9, 4, 2), None),
        (steps(99, 4, 2), None),
        (steps(9, 4, 2) | {150: 50}, None),
        (steps(9, 3, 2.5), "speed: at step 300, 2.5 is 25.0% above the baseline of 2 (tolerance 5%)"),
        (steps(9, 4), "speed: step 300 is in the baseline, but was not logged"),
        (steps(9, 4, 2, nan), "speed: nan at step 400"),
    ],
)
def test_a_list_in_the_baseline_is_held_step_by_step(tmp_path, logged, problem):
    write_events(tmp_path, {"speed": logged})
    baseline = {"start_step": 100, "step_interval": 100, "speed": [9, 4, 2]}
    assert judge(tmp_path, baseline, gate(better="lower", skip_steps=1)).problem == problem


@pytest.mark.parametrize(
    ("content", "baseline", "problem"),
    [
        (b'{"speed": 99}', '{"speed": 100}', None),
        (b'\xef\xbb\xbf{"speed": [98, 99]}\r\n', '{"speed": 100}', None),
        (b'{"speed": [1, 2]}', '{"speed": [1, 2], "start_step": 5, "step_interval": 5}', None),
        (b'{"speed": [1, 2]}', '{"speed": [1, 2, 3]}', "2 values were logged, but the baseline has 3"),
        (b'{"speed": -106}', '{"speed": -100}', "6.0% below"),
        (b'{"speed": -1}', '{"speed": 0}', "-1 is 1 below the baseline of 0"),
        (b'{"speed": NaN}', '{"speed": 100}', "nan at step 0"),
        (b'{"speed": true}', '{"speed": 1}', "holds true, which is not a number"),
        (b'{"speed": 9', '{"speed": 1}', "m.json: it is not JSON"),
        (b"[" * 100_000, '{"speed": 1}', "nested too deeply"),
        (b'{"speed": 1}', '{"speed": NaN}', "'speed' is not finite"),
        (b'{"speed": 1}', '{"speed": "1,5"}', 'holds "1,5", which is not a number'),
        (b'{"speed": 1}', '{"speed": []}', "has no value after the warm-up"),
        (b'{"speed": 1}', '{"speed": 9, "speed": 1}', "has the key 'speed' twice"),
        (b'{"speed": 1}', "[1]", "base.json: it is not a JSON object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_metrics_and_baselines(tmp_path, content, baseline, problem):
    (tmp_path / "m.json").write_bytes(content)
    found = judge(tmp_path, baseline).problem
    assert problem in found if problem else found is None


def test_no_file_is_a_failure(tmp_path):
    result = judge(tmp_path, {"speed": 100})
    assert result.problem.startswith("No metrics file matches tb/**")
    assert result.new_baseline is None


def test_the_new_baseline_keeps_the_old_one_s_shape_and_passes(tmp_path):
    (tmp_path / "m.json").write_text('{"speed": [1, 50, 70], "eval": {"loss": [3, 2]}}')
    gates = [
        gate(baseline_key="a100.speed", skip_steps=1),
        gate(tag="eval.loss", baseline_key="losses", better="lower"),
        gate(baseline_key="new", aggregate="max"),
    ]
    old = {"note": "keep", "a100": {"speed": 100}, "losses": [1, 1]}
    result = judge(tmp_path, old, *gates, earlier={trend_key(gates[0]): [101, 99]})
    assert result.new_baseline == {"note": "keep", "a100": {"speed": 60}, "losses": [3, 2], "new": 70}
    assert [each.trend for each in result.measurements] == [(101, 99), (), ()]
    assert result.measurements[2].problem == "base.json has no key 'new'"
    assert judge(tmp_path, result.new_baseline, *gates).problem is None


@pytest.mark.skipif(not OUTSIDE.exists(), reason="other projects' files are not here")
@pytest.mark.parametrize(("name", "warm_up"), [("pax-8DP1FSDP1TP1PP", 1), ("t5x-8G2N", 0)])
@pytest.mark.parametrize(
    ("speed", "loss", "failed"), [(1, 1, []), (0.94, 1, ["speed"]), (1.2, 1.11, ["loss"])]
)
def test_other_projects_baselines_need_no_conversion(tmp_path, name, warm_up, speed, loss, failed):
    text = (OUTSIDE / "baselines" / f"{name}.json").read_text()
    old = json.loads(text)
    series = {
        "speed": steps(*(value * speed for value in old["step_times"])),
        "loss": steps(*(value * loss for value in old["loss_values"])),
    }
    write_events(tmp_path, series)
    result = judge(
        tmp_path,
        text,
        gate(baseline_key="step_time_avg", skip_steps=warm_up),
        gate(tag="loss", baseline_key="loss_values", better="lower", tolerance=0.1),
    )
    assert [each.tag for each in result.measurements if each.problem] == failed
    assert list(result.new_baseline) == list(old)


def write_writer(folder, name, *events):
    """Each event is a time, a step and a value. The value None says that the writer restarts at that step."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    with (folder / f"events.out.tfevents.{name}").open("wb") as file:
        for time, step, value in events:
            said = {"summary": {"value": [{"tag": "speed", "simple_value": value}]}}
            said = {"session_log": {"status": SessionLog.START}} if value is None else said
            RecordWriter(file).write(Event(wall_time=time, step=step, **said).SerializeToString())


NO_STEPS = [[(1, 0, 10), (2, 0, 40), (3, 0, 100)]]
TWO_NODES = [[(1, 1, 10), (3, 2, 60)], [(1, 1, 20), (3, 2, 100)]]
SHARED_STEPS = {
    "no steps": (NO_STEPS, {}, 50),
    "no steps, after a warm-up": (NO_STEPS, {"skip_steps": 1, "aggregate": "min"}, 40),
    "no steps, the last": (NO_STEPS, {"aggregate": "last"}, 100),
    "two nodes, after a warm-up": (TWO_NODES, {"skip_steps": 1}, 80),
    "two nodes, the last": (TWO_NODES, {"aggregate": "last"}, 60),
    "a restart that does not say so": ([[(1, 1, 90), (2, 2, 30)], [(4, 2, 90)]], {}, 70),
    "a restart that says so": ([[(1, 1, 80), (2, 2, 30)], [(3, 2, None), (4, 2, 100)]], {}, 90),
    "a restart within a file": ([[(1, 1, 80), (2, 2, 30), (3, 2, None), (4, 2, 100)]], {}, 90),
    "another node's start": ([[(1, 1, 10), (5, 2, 40)], [(2, 0, None), (3, 1, 100)]], {}, 50),
    "a restart hides no NaN": ([[(1, 1, nan)], [(3, 1, None), (4, 1, 100)]], {}, None),
}


@pytest.mark.parametrize(("writers", "changes", "value"), SHARED_STEPS.values(), ids=SHARED_STEPS)
def test_values_that_share_a_step_all_count(tmp_path, writers, changes, value):
    for number, events in enumerate(writers):
        write_writer(tmp_path, number, *events)
    assert judge(tmp_path, {"speed": 100}, gate(**changes)).measurements[0].value == value


def test_each_node_is_held_to_a_list_in_the_baseline(tmp_path):
    for number, events in enumerate(TWO_NODES):
        write_writer(tmp_path, number, *events)
    assert "at step 2, 60 is 40.0% below" in judge(tmp_path, {"speed": [10, 100]}).problem


REPEATED = {"benchmarks": [{"name": "BM/8", "real_time": 90}, {"name": "BM/8", "real_time": 70}]}
TOOLS = {
    "pytest-benchmark": (
        {"benchmarks": [{"name": "t[0.5]", "stats": {"mean": 80}}, {"name": "t", "stats": {"mean": 1}}]},
        "benchmarks.t[0.5].stats.mean",
    ),
    "Google Benchmark": (REPEATED, "benchmarks.BM/8.real_time"),
    "github-action-benchmark": ([{"name": "All reduce", "unit": "GB/s", "value": 80}], "All reduce.value"),
    "steps below the name": ({"speed": {"values": {"10": 70, "5": 90}}}, "speed.values"),
    "names below the steps": ({"10": {"speed": 70}, "5": {"speed": 90}}, "speed"),
    "one step by its name": ({"speed": {"10": 80, "5": 1}}, "speed.10"),
    "one name spelled in two ways": ({"a.b": 70, "a": {"b": 90}}, "a.b"),
}


@pytest.mark.parametrize(("document", "tag"), TOOLS.values(), ids=TOOLS)
def test_the_json_of_benchmark_tools_is_gated_and_serves_as_a_baseline(tmp_path, document, tag):
    (tmp_path / "m.json").write_text(json.dumps(document))
    assert "80 is 20.0% below" in judge(tmp_path, {"speed": 100}, gate(tag=tag)).problem
    own = judge(tmp_path, document, gate(tag=tag, baseline_key=tag))
    assert (own.problem, own.measurements[0].baseline) == (None, 80)
    assert judge(tmp_path, own.new_baseline, gate(tag=tag, baseline_key=tag)).problem is None


def test_a_mapping_of_steps_in_the_baseline_is_held_step_by_step(tmp_path):
    write_events(tmp_path, {"speed": steps(1, 50, 100)})
    result = judge(tmp_path, {"speed": {"300": 100, "200": 100}})
    assert "at step 200, 50 is 50.0% below" in result.problem
    assert result.new_baseline == {"speed": {"300": 100, "200": 50}}


def test_a_benchmark_that_broke_does_not_pass_with_its_time_of_zero(tmp_path):
    (tmp_path / "m.json").write_text('[{"name": "BM", "error_occurred": true, "real_time": 0}]')
    assert "did not run" in judge(tmp_path, {"speed": 1}, gate(tag="BM.real_time", better="lower")).problem
