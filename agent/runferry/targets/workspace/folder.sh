# What the daemon does to one attempt's folder. The job may have changed anything in it, so no link is followed.

read_claim() { readlink "$1/claim" || [ ! -L "$1/claim" ]; }

revoke_claim() {
    mkdir -p "$1" || return
    ln -s revoked "$1/claim" 2>/dev/null || [ -L "$1/claim" ] || ln -s revoked "$1/claim"
    readlink "$1/claim"
}

read_go_ahead() { readlink "$1/go-ahead" || is_gone_or_readable "$1/go-ahead"; }

give_go_ahead() { # FOLDER. Prints "go", unless the job has given up waiting
    ln -s go "$1/go-ahead" 2>/dev/null
    readlink "$1/go-ahead"
}

# A step whose claim could be revoked will never run. Its allocation ends any other.
cancel_step() { # FOLDER ALLOCATION_FOLDER
    local claim marker=$2/steps/cancel.${1##*/}
    claim=$(revoke_claim "$1") || return
    [ "$claim" != revoked ] || marker=$1/out/stopped.0.0.143.0
    mkdir -p "${marker%/*}" && touch "$marker"
}

# For a job on the login node: "alive", the seconds since its last sign of life and its start, or else how it ended.
read_supervisor() { # FOLDER
    local alive=login-node/${1##*/} beat_at
    if beat_at=$({ true <"$alive" && date -r "$alive" +%s; } 2>/dev/null); then # opening it makes NFS look again
        echo "alive $(($(date +%s) - beat_at)) $(stat -c %Y "$1/claim")"
    elif [ -f "$1/ended" ]; then
        head -c 200 "$1/ended"
    else
        is_gone_or_readable "$alive" && is_gone_or_readable "$1/ended"
    fi
}

read_children() { [ ! -f "$1/job/children" ] || head -c 65536 "$1/job/children" | tr -d '\0'; }

# Until when a job that is submitted in its workspace is the attempt's child. Earlier releases followed none.
read_release_time() { # FOLDER
    [ ! -f "$1/job/sbatch.sh" ] || if [ -L "$1/job/released" ]; then stat -c %Y "$1/job/released"; else date +%s; fi
}

read_nodes() { [ ! -f "$1/job/nodes" ] || head -c 4096 "$1/job/nodes"; }

read_health_reports() { # FOLDER
    local report
    for report in "$1"/job/unhealthy.*.txt; do
        [ ! -f "$report" ] || [ -L "$report" ] || head -c 65536 "$report"
    done | head -c 65536 | tr -d '\0'
}

is_folder() { [ -d "$1" ] && [ ! -L "$1" ]; }

# `test` gives the same answer for an I/O error as for a path that does not exist. This fails for the error.
is_gone_or_readable() {
    local said
    said=$(LC_ALL=C ls -d -- "$1" 2>&1) || [[ $said == *": No such file"* ]] || { echo "$said"; false; }
}

# Jobs leave read-only folders, as Go and Bazel do.
delete() {
    rm -rf -- "$1" 2>/dev/null && return
    find "$1" -type d ! -perm -700 -exec chmod u+rwx {} \; 2>/dev/null
    rm -rf -- "$1"
}

forget_secrets() {
    local folder
    for folder in "$1" "$1/job"; do
        is_folder "$folder" || { is_gone_or_readable "$folder"; return; }
        [ -w "$folder" ] && [ -x "$folder" ] || chmod u+rwx "$folder"
    done
    [ ! -f "$1/job/sbatch.sh" ] || ln -sfT sbatch.sh "$1/job/released" 2>/dev/null
    [ ! -e "$1/job/private" ] || delete "$1/job/private"
}

delete_archives() { ! is_folder "$1" || rm -rf -- "$1"/source-*; }

# A changed file counts like a missing one: a formatter that has failed and mended the source would pass next time.
is_whole() {
    local list=$1/job/files changed
    local look='find "$@" -prune ! -type d -newer "$0" ! -path "*/.git/*index" -print -quit' # `git status` writes those
    [ -s "$list" ] && changed=$(xargs -0 sh -c "$look" "$list" <"$list" 2>/dev/null) && [ -z "$changed" ]
}

# Removes the files that still have the time which rf_check_out gave them, and the folders that are then empty.
trim() {
    local work stamp ready before unchanged spared
    is_folder "$1" || return 0
    for work in "$1"/work*; do
        stamp=$1/job/checkout${work##*/work} ready=$1/job/ready${work##*/work}
        is_folder "$work" && [ -f "$stamp" ] || continue
        before=$(($(date -r "$stamp" +%s%N) - 1))
        unchanged=(-newermt "@${before%?????????}.${before: -9}" ! -newer "$stamp")
        [ ! -f "$ready" ] || unchanged+=(! -cnewer "$ready") # a copy that the job made with `cp -p` stays
        # .git stays whole if the job changed more than its index, which even `git status` writes.
        if [ "$(find "$work/.git" -type f ! -name index ! \( "${unchanged[@]}" \) -print -quit 2>/dev/null)" ]; then
            spared=(! -path "$work/.git/*")
        else
            spared=()
            delete "$work/.git"
        fi
        find "$work" -mindepth 1 "${spared[@]}" \( ! -type d "${unchanged[@]}" -o -type d -empty \) -delete || return
    done
}

# Writes some data into the current folder, since a full disk may still take an empty file.
probe_space() (
    trap 'rm -f "probe-$$"' EXIT
    head -c 1048576 /dev/urandom >"probe-$$"
)
