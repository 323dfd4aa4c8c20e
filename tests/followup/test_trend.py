from contextlib import closing

from runferry.followup.trend import earlier_values, remember_values
from runferry.model.data.outcome import Measurement
from runferry.model.data.plan import Gate
from runferry.model.data.state import Deployment
from runferry.store import database
from runferry.store.record import Record
from tests.support.replies import SUBMISSION, a_job, a_request

GATE = Gate(tag="speed", baseline_key="speed", better="higher", tolerance=0.05)


def on_main(suffix):
    request = a_request([], submission=SUBMISSION.model_copy(update={"name_suffix": suffix}))
    origin = request.origin.model_copy(update={"ref": "refs/heads/main"})
    posted = Deployment(id=1, created_at=0)
    request.intent = request.intent.model_copy(update={"origin": origin, "deployment": posted})
    return request


def test_each_use_of_a_run_file_has_a_trend_of_its_own(tmp_path):
    last_night = a_job("train")
    tonight = a_job("train", spec=last_night.spec.model_copy(update={"id": "another"}))
    with closing(database.connect(tmp_path)) as connection:
        record = Record(connection, lambda: 0)
        for suffix, value in (("", 1), ("h100", 3)):
            measured = Measurement(tag="speed", better="higher", baseline=1, value=value)
            remember_values(record, on_main(suffix), last_night, [GATE], [measured])
        trends = [earlier_values(record, on_main(suffix), tonight) for suffix in ("", "h100")]
    assert [list(trend.values()) for trend in trends] == [[[1]], [[3]]]
