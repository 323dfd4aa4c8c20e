# Carries out sbatch's options for the job's name, folder and files, since Slurm's own must stay runferry's.
rf_act_as_submitted() {
    export SLURM_JOB_NAME=$rf_job_name SLURM_SUBMIT_DIR=$rf_work
    [ "$rf_open_mode" = append ] || unset SLURM_OPEN_MODE # it is runferry's, and the job's own srun would heed it
    [ -z "$rf_chdir" ] || cd -- "$rf_chdir" || exit
    [ -z "$rf_output_pattern" ] || { rf_open "$rf_output_pattern" "$rf_open_mode"; rf_stdout=$rf_file; }
    [ -z "$rf_is_script" ] || { rf_point repo "$rf_work"; rf_point output "$rf_folder"; }
    [ -z "$rf_error_pattern" ] || { rf_open "$rf_error_pattern" "$rf_open_mode"; rf_stderr=$rf_file; }
    [ -z "$rf_input_pattern" ] || { rf_expand "$rf_input_pattern"; rf_stdin=$rf_file; }
}

# Gives those files to the tasks. Descriptors 7 and 8 are those from which they are copied to the log.
rf_redirect() {
    [ -z "$rf_stdin" ] || exec <"$rf_stdin" || exit
    [ -z "$rf_stdout" ] || exec >>"$rf_stdout" 2>&1 || exit
    [ -z "$rf_stderr" ] || exec 2>>"$rf_stderr" || exit
    exec 7<&- 8<&-
}

# Sets rf_file to a file name pattern of sbatch's, filled in.
rf_expand() {
    local rest=$1 width value
    rf_file=
    [[ $rest != *\\* ]] || { rf_file=${rest//\\/}; return; }
    while [[ $rest =~ ^([^%]*)%([0-9]*)(.)(.*)$ ]]; do
        rf_file=$rf_file${BASH_REMATCH[1]} width=${BASH_REMATCH[2]} rest=${BASH_REMATCH[4]}
        case ${BASH_REMATCH[3]} in
            j | J) value=$SLURM_JOB_ID ;;
            A) value=$rf_id ;;
            a) value=${SLURM_ARRAY_TASK_ID:-4294967294} ;;
            n | t) value=0 ;;
            r) value=$rf_run ;;
            N) value=$SLURMD_NODENAME width= ;;
            s) value=batch width= ;;
            u) value=$USER width= ;;
            x) value=$SLURM_JOB_NAME width= ;;
            %) value=% width= ;;
            *) value=%$width${BASH_REMATCH[3]} width= ;;
        esac
        [ -z "$width" ] || printf -v value %0*d "$((10#$width > 10 ? 10 : 10#$width))" "$value"
        rf_file=$rf_file$value
    done
    rf_file+=$rest
}

# Makes one of the script's own output files, and sets rf_file and rf_folder. The script writes to it directly.
# The log gets a copy through descriptor 7 or 8, which still leads to the file after the script has moved it.
rf_copied=() rf_offsets=() rf_common=()
rf_open() {
    local common=/dev/null PATH=/usr/bin:/bin:$PATH
    rf_expand "$1"
    rf_folder=$PWD
    [ "$rf_file" != none ] || rf_file=/dev/null
    [[ $rf_file != /dev/* || $rf_file == /dev/shm/* ]] || { rf_file=/dev/stdout; return; }
    [[ $rf_file == /* ]] || rf_file=$PWD/$rf_file
    [[ $rf_file != "${rf_copied[0]}" && $rf_file != "${rf_common[0]}" ]] || { rf_file=${rf_copied[0]}; return; }
    rf_folder=${rf_file%/*}/
    mkdir -p -- "$rf_folder" && : >>"$rf_file" || exit
    if [[ $rf_array && ! $1 =~ %[0-9]*[ajJ] ]]; then # all tasks name this file, and each must log only its own lines
        common=$rf_file rf_file=$rf_dir/job/stream.${#rf_copied[@]}.$rf_part.$rf_run
        : >"$rf_file" || exit
    fi
    [ "$2" = append ] || : >"$rf_file"
    eval "exec $((7 + ${#rf_copied[@]}))<\"\$rf_file\"" || exit
    rf_copied+=("$rf_file") rf_offsets+=("$(($(wc -c <"$rf_file") + 1))") rf_common+=("$common")
}
rf_beside() {
    local index
    for index in "${!rf_copied[@]}"; do
        (
            rf_ignore_signals
            PATH=/usr/bin:/bin:$PATH
            tail -c "+${rf_offsets[index]}" -f -s 0.1 --pid="$rf_child" <&$((7 + index)) | tee -a "${rf_common[index]}"
        ) &
        rf_helpers+=" $!"
    done
}

# Points one of the attempt's links to a folder, in one step, since other tasks of an array may be starting.
rf_point() {
    local PATH=/usr/bin:/bin:$PATH
    ln -sfn "$2" "$rf_dir/$1.$rf_part" && mv -fT "$rf_dir/$1.$rf_part" "$rf_dir/$1"
}
