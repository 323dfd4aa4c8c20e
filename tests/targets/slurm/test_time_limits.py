"""The time limit of a job that names none."""

import pytest

from runferry.targets.slurm.sbatch.time_limits import read_time_limits

LIMITS = """\
PartitionName=short Default=YES QoS=N/A DefaultTime=00:05:00 MaxTime=00:30:00
PartitionName=long Default=NO QoS=N/A DefaultTime=00:05:00 MaxTime=7-00:00:00
PartitionName=debug Default=NO QoS=quick MaxTime=UNLIMITED
normal|
quick|00:10:00
hour|01:00:00
ci|||normal|
students|||normal|02:00:00
guests||hour|hour,normal|00:20:00
"""


@pytest.mark.parametrize(
    ("options", "minutes"),
    [
        ({}, 30),
        ({"partition": "long"}, 360),
        ({"partition": "short,long"}, 360),
        ({"partition": "unknown"}, 360),
        ({"partition": "debug", "qos": "hour"}, 10),
        ({"partition": "long", "qos": "hour"}, 60),
        ({"partition": "long", "account": "students"}, 120),
        ({"partition": "long", "account": "guests"}, 60),
    ],
)
def test_the_default_is_lowered_to_what_applies(options, minutes):
    assert read_time_limits(LIMITS).default_minutes([options]) == minutes


def test_no_answer_leaves_the_default():
    assert read_time_limits("").default_minutes([{}]) == 360
