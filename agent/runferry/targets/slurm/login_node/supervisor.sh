# Stands in for Slurm over one job, in a session of its own, so that it outlives the daemon and its SSH connection.
# It ends the job when the time is up or rf_wanted is removed, and then writes `ended`, as a local job's supervisor does.
# It shows that it lives by the time of the file rf_alive, since the daemon may reach another login node next time.
[ "$rf_is_over_ssh" ] || unset LD_LIBRARY_PATH # it is the daemon's
rf_id=${HOSTNAME%%.*}:$$
mkdir -p "${rf_alive%/*}" && : >"$rf_alive" && : >"$rf_wanted" && ln -s "$rf_id" "$rf_dir/claim" || {
    rm -f "$rf_alive" "$rf_wanted"
    exit 1
}
echo "Started on the login node as $rf_id"
cd "$rf_dir" && exec >>out/main.log 2>&1 || exit
printf -v started_at '%(%s)T' -1

set -m # the job gets a process group of its own
RUNFERRY_CLAIM=$rf_id rf_supervised=$rf_dir "$BASH" "$rf_dir/job/batch.sh" &
job=$! stopped_by='' beat_at=0
set +m
exec 2>/dev/null

# Also those that have left the group. One that slurmd has started has the job's variables too, but is Slurm's to end.
kill_processes() {
    kill -KILL -- "-$job"
    grep -lszxF "rf_supervised=$rf_dir" /proc/[0-9]*/environ | xargs -r grep -Lsz ^SLURMD_NODENAME= |
        cut -d/ -f3 | xargs -r kill -KILL
}
# A guard, whose input closes when this script ends, also if it is killed. Its line spares it the killing.
exec {guard}> >(trap '' TERM; read -r _ || kill_processes; rm -f "$rf_alive" "$rf_wanted") {never}<> <(:)
pause() {
    read -r -t 0.2 -u "$never" _
    ((SECONDS - beat_at < rf_beat_seconds)) || { touch -d "@$((started_at + SECONDS))" "$rf_alive" && beat_at=$SECONDS; }
}
is_cancelled() { [ ! -e "$rf_wanted" ] && [ -e "$rf_alive" ]; } # a fault of the file system hides both

while [ -z "$stopped_by" ] && kill -0 "$job"; do
    pause
    ((SECONDS - beat_at < rf_silent_seconds)) || exit # the daemon takes it for lost
    ((SECONDS <= rf_limit_seconds)) || stopped_by='timeout'
    ! is_cancelled || stopped_by='cancel'
done
if [ "$stopped_by" ]; then
    kill -TERM -- "-$job"
    deadline=$((SECONDS + rf_kill_wait_seconds))
    while ((SECONDS < deadline)) && kill -0 "$job"; do pause; done
fi
kill_processes
wait "$job"
printf -v result '{"code": %d, "stopped_by": "%s", "started_at": %d, "ended_at": %(%s)T}' $? "$stopped_by" "$started_at" -1
deadline=$((SECONDS + rf_silent_seconds))
until echo "$result" >ended || ((SECONDS > deadline)); do pause; done # the disk may be full
rm -f "$rf_alive"
echo >&"$guard"
