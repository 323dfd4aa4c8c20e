# The sbatch that a job and its children find. It ends the new job's comment with the attempt's folder, so that
# squeue shows whose child that is from its first moment. It also notes the id, for a time when squeue has forgotten it.
set +eu
# A build may have noted this sbatch's path for a later job, as CMake does.
[ ! -f "${GITHUB_OUTPUT%/*}/sbatch.sh" ] || folder=${GITHUB_OUTPUT%/job/*}
arguments=("$@") comment='' given='' script='' has_script=''

# Options end at the script, which is the first argument that names one.
for ((index = 0; index < $#; index++)); do
    word=${arguments[index]}
    case $word in
        --comment=*) given=$index comment=${word#*=} ;;
        --comment) given=$((++index)) comment=${arguments[index]} ;;
        --wrap) has_script=$((++index)) ;;
        --wrap=*) has_script=1 ;;
        -[hV] | --help | --usage | --version) exec "$real" "$@" ;;
        -*) ;;
        /dev/fd/* | /dev/stdin) has_script=1 ;; # sbatch alone may read it
        *)
            [ -f "$word" ] || word=$(type -P -- "$word")
            [[ -f $word && $(head -c 2 -- "$word" | tr -d '\0') == '#!' ]] || continue
            script=$(grep -a '^#SBATCH' -- "$word") has_script=1
            break
            ;;
    esac
done
if [ -z "$has_script" ] && [ ! -t 0 ]; then
    script=$(cat)
    exec <<<"$script"
fi

pattern=$'^#SBATCH.*[[:space:]]--comment[= ] *("([^"]*)"|\'([^\']*)\'|([^[:space:]]+))'
while IFS= read -r line; do
    [[ $given || ! $line =~ $pattern ]] || comment=${BASH_REMATCH[2]}${BASH_REMATCH[3]}${BASH_REMATCH[4]}
done <<<"$script"
comment=${comment//$'\n'/ }
comment="${comment:0:500}${comment:+; }runferry parent=$folder"
if [ -z "$given" ]; then
    arguments=("--comment=$comment" "$@")
elif [[ ${arguments[given]} == --comment=* ]]; then
    arguments[given]=--comment=$comment
else
    arguments[given]=$comment
fi

# The child must not take these for its own. They describe the parent's share, often as runferry chose it.
unset rf_attempt SLURM_NPROCS SLURM_DISTRIBUTION SLURM_OVERLAP SLURM_TASK_PROLOG SRUN_CPUS_PER_TASK "${!SLURM_NTASKS@}" \
    "${!SLURM_CPUS_PER_@}" "${!SLURM_MEM_PER_@}" "${!SLURM_GPUS@}" "${!SLURM_TRES_@}" "${!SLURM_CPU_BIND@}" "${!SLURM_STEP@}"
[[ ! $PATH =~ (.*)"$folder"/job/bin[.0-9]*:(.*) ]] || PATH=${BASH_REMATCH[1]}${BASH_REMATCH[2]} # the parent's srun

"$real" "${arguments[@]}" | while IFS= read -r line; do
    [[ ! $line =~ ^(Submitted\ batch\ job\ )?([0-9]+)$ ]] || echo "${BASH_REMATCH[2]}" 2>/dev/null >>"$folder/job/children"
    printf '%s\n' "$line"
done
exit "${PIPESTATUS[0]}"
