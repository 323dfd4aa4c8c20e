"""Jobs of a storm that pass an output and a file on, and what their dependents must have got."""


def hand_over(jobs, key, taker):
    """Both hold the mark of the run that made them, and the job also tries to pass its secret on."""
    jobs[key] |= {"BUILT": "{mark}", "artifacts": "built", "SUMMARY": "Used {secret}"}
    taker["download"] = key
    if "matrix" not in jobs[key]:
        jobs[key]["OUTPUT"] = "mark={mark}\nleak={secret}"
        taker["GOT"] = f"${{{{ needs.{key}.outputs.mark }}}}"


def mistakes(job, runs, givers):
    """`givers` pairs each job that it downloads with the runs that made that job's files."""
    if job.outcome.conclusion == "failure" and not runs:
        yield f"{job.id} did not run: {job.outcome.reason}"
    for run in runs:
        marks = {f"{giver.spec.slug}/" * bool(giver.spec.matrix): its[-1].mark for giver, its in givers}
        files = {f"{folder}built": (0o750, mark.encode()) for folder, mark in marks.items()}
        if (run.downloaded, run.env.get("GOT")) != (files, marks.get("")):
            yield f"{run.mark} got {run.downloaded} and {run.env.get('GOT')}, not those of {marks}"
