# Lets the job submit jobs of its own, which the daemon follows. Its sbatch is sbatch.sh.
rf_offer_sbatch() {
    local bin=$rf_dir/job/submit.$rf_part real
    real=$(type -P sbatch) || return 0
    command -p mkdir -p "$bin" || exit
    printf '#!/bin/bash\nfolder=%q real=%q\n. "$folder/job/sbatch.sh"\n' "$rf_dir" "$real" >"$bin/sbatch" || exit
    command -p chmod +x "$bin/sbatch"
    export PATH=$bin:$PATH
}

# Waiting for a child is no silence. Slurm is asked ten times in the time for which the job may be silent.
rf_is_excused() {
    rf_is_pulling && return
    (((rf_quiet * 10 / rf_silence_seconds) > ((rf_quiet - rf_tick) * 10 / rf_silence_seconds))) || return
    PATH=$PATH:$rf_slurm_path timeout 10 squeue --noheader --all --user="$UID" --Format='Comment:|,WorkDir:' |
        grep -F -e "runferry parent=$rf_dir|" -e "/attempts/${rf_work##*/attempts/}" >/dev/null
}
