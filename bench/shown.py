"""When things first showed on GitHub, as the sandbox saw it."""

import re

from runferry.model.protocol.reply import decode_reply


class Verdicts:
    """A job's verdict is shown by its own check or by the summary, whichever comes first."""

    def __init__(self, github):
        self._writes = []
        self._first = {}
        github.check_listeners.append(self._note)

    def _note(self, check):
        if check.conclusion or "/" not in check.external_id:
            self._writes.append((check.updated_at, check.name, check.external_id, check.text))

    def times(self):
        """By job name. Reading is left until now, to keep the sandbox's answers quick."""
        while self._writes:
            at, name, external_id, text = self._writes.pop(0)
            if "/" in external_id:
                self._first.setdefault(name.rpartition(" / ")[2], at)
            elif reply := decode_reply(text):
                for job in filter(lambda job: job.done, reply.jobs):
                    self._first.setdefault(job.name, at)
        return self._first


class Lines:
    """The delay of every log line up to the last one shown. `written_at(check, n)` dates a job's line n."""

    def __init__(self, github, written_at):
        self.delays = []  # (when it was written, seconds until its job's check had it)
        self.next_line = {}
        self._written_at = written_at
        github.check_listeners.append(self._note)

    def _note(self, check):
        if "/" in check.external_id and (numbers := re.findall(r"line (\d+) ", (check.text or "")[-300:])):
            for number in range(self.next_line.get(check.id, 0), int(numbers[-1]) + 1):
                written_at = self._written_at(check, number)
                self.delays.append((written_at, check.updated_at - written_at))
            self.next_line[check.id] = int(numbers[-1]) + 1
