# Finds rf_program, and hides from it all variables but those that it needs, so that SBATCH_PARTITION and its like
# have no effect. job_environment holds the few NAME=value pairs that a job may start with.
type "$rf_program" >/dev/null 2>&1 || . /etc/profile >/dev/null 2>&1
for name in $(compgen -e); do
    [[ " PATH ${rf_for_jobs[*]} ${rf_for_commands[*]} " == *" $name "* ]] || export -n "${name?}"
done
for name in $(compgen -A function); do unset -f "$name"; done
job_environment=("PATH=$rf_job_path")
for name in "${rf_for_jobs[@]}"; do [ -z "${!name}" ] || job_environment+=("$name=${!name}"); done

within() { # SECONDS COMMAND...
    hash "$2" 2>/dev/null || { echo "$2: command not found" >&2; return 127; }
    timeout -k 1 "$@"
}
