"""The pieces from which a scheduler makes its `Frame`. All of them are shell text."""

from runferry.model.data.plan import JobSpec
from runferry.targets.batch.containers import Container

LOGIN = """\
# The login environment, as `bash -l` would make it.
[ ! -r /etc/profile ] || . /etc/profile
for rf_file in ~/.bash_profile ~/.bash_login ~/.profile; do
    [ ! -r "$rf_file" ] || { . "$rf_file"; break; }
done
rf_plain_shell
"""


def start_task(
    spec: JobSpec, container: Container | None = None, launcher: str = "", redirections: str = ""
) -> str:
    """Run the job's own script, in its container if it has one. A launcher starts it once for each task."""
    before, prefix = container or Container()
    words = [
        '. "$rf_dir/job/private/entrypoint";' if container and spec.entrypoint else "",
        "exec",
        launcher,
        prefix,
        "sh" if container else "bash",  # dash would drop exported functions, such as `module`
        '"$rf_dir/job/task.sh"',
        redirections,
    ]
    task = f"rf_task() {{ {' '.join(filter(None, words))}; }}"
    return "\n".join(filter(None, [before, task, "rf_supervise rf_task"]))
