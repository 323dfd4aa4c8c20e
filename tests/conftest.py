import os
import signal
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.lab import PARTS, is_up, slurm_state

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # tests start many processes, and each would compile anew
# A shell starts a background job with SIGINT ignored, and the processes that tests start would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The same examples on every run, and no verdict on how long a busy machine takes over them.
settings.register_profile(
    "steady", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("steady")

pytest_plugins = [
    f"tests.support.{path.stem}"
    for path in sorted(Path(__file__).with_name("support").glob("*.py"))
    if "@pytest.fixture" in path.read_text()
]

LEFT_OUT = "needs the lab: "


@pytest.fixture(scope="session", autouse=True)
def home_without_login_files(tmp_path_factory):
    """Jobs log in. The login files of whoever runs the tests may be slow, or leave a lock when a job is killed."""
    home = tmp_path_factory.mktemp("home")
    for name in (".config", ".npmrc", ".gitconfig"):  # which say where packages come from, and who commits
        if (Path.home() / name).exists():
            (home / name).symlink_to(Path.home() / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not any(map(is_up, PARTS)) and not item.config.option.markexpr:
        pytest.skip(LEFT_OUT + "time (`pytest -m slow` runs them without the lab)")
    for part in PARTS:
        if item.get_closest_marker(part) and not is_up(part):
            if os.environ.get("RUNFERRY_LAB_REQUIRED"):
                pytest.fail(f"the lab's {part} is not up")
            pytest.skip(LEFT_OUT + part)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and item.get_closest_marker("slurm"):
        report.sections.append(("The lab's Slurm", slurm_state()))
    return report


def pytest_terminal_summary(terminalreporter):
    reasons = (report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    left_out = Counter(reason.partition(LEFT_OUT)[2] for reason in reasons if LEFT_OUT in reason)
    if left_out:
        counts = ", ".join(f"{count} that need {part}" for part, count in left_out.items())
        terminalreporter.write_line(f"Left out: {counts}.")
        terminalreporter.write_line("To run them, start the lab (Debian 12, as root): make lab-up")
