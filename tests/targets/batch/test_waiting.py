import subprocess

from runferry.targets.shell import SCRIPTS


def test_a_child_that_ends_together_with_a_signal_is_not_waited_for_for_ever():
    """bash loses about half of these ends. The relay of the log stands for another child that outlives it."""
    script = """
        exec 9> >(trap '' TERM; cat)
        trap 'rf_woken=1' TERM
        for _ in {1..50}; do
            (sleep 0.002; kill -TERM $$; exit 7) &
            rf_wait $!
            echo "$rf_code"
        done
    """
    ended = subprocess.run(
        ["bash", "-c", SCRIPTS["batch/job.sh"] + script], capture_output=True, text=True, timeout=60
    )
    codes = ended.stdout.split()
    assert len(codes) == 50 and set(codes) <= {"7", "143"}
