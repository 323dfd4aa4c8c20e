# shellcheck shell=sh
# A step's part of task.sh. It makes the step's share look like a job of its own.
if [ "$rf_own_proof" ] && [ "$SLURM_LOCALID" = 0 ]; then # for step.sh and nested_task.sh
    while read -r rf_name rf_cpus; do [ "$rf_name" != Cpus_allowed_list: ] || break; done </proc/self/status
    echo "$SLURMD_NODENAME $SLURM_STEP_ID $SLURM_STEP_NODELIST $rf_cpus $SLURM_STEP_GPUS" >>"$rf_own_proof"
elif [ "$rf_own_proof" ] && [ ! -s "$rf_own_proof" ]; then # this task may fail before the node's first one is up
    echo "- $SLURM_STEP_ID $SLURM_STEP_NODELIST" >>"$rf_own_proof"
fi

# With `launch: once`, the tasks on the other nodes only hold the step's share there, until the first one has ended.
if [ "$rf_hold" ] && [ "$SLURM_NODEID" = 0 ]; then
    trap : TERM
    rf_hold='' bash "$0"
    rf_code=$?
    [ $rf_code = 0 ] || echo $rf_code >"$rf_hold.code"
    rm -f "$rf_hold"
    exit $rf_code
elif [ "$rf_hold" ]; then
    trap '' TERM
    while ls "${rf_hold%/*}" >/dev/null && [ -e "$rf_hold" ]; do sleep 0.3; done # the listing makes NFS look again
    exit 0
fi

if [ "$RUNFERRY_NODES" = 1 ]; then
    RUNFERRY_HEAD=$(uname -n) rf_times=''
else # a list of nodes looks like a[01-04,07]b,c
    RUNFERRY_HEAD=$(echo "$SLURM_STEP_NODELIST" | sed 's/\[\([0-9]*\)[^]]*\]/\1/g; s/,.*//') rf_times="(x$RUNFERRY_NODES)"
    case $RUNFERRY_ADDRESSES in *" $RUNFERRY_HEAD="*)
        RUNFERRY_HEAD=${RUNFERRY_ADDRESSES#*" $RUNFERRY_HEAD="}
        RUNFERRY_HEAD=${RUNFERRY_HEAD%% *}
        ;;
    esac
fi
export SLURM_JOB_NUM_NODES="$RUNFERRY_NODES" SLURM_NNODES="$RUNFERRY_NODES"
export SLURM_JOB_NODELIST="$SLURM_STEP_NODELIST" SLURM_NODELIST="$SLURM_STEP_NODELIST"
export SLURM_JOB_CPUS_PER_NODE="$SLURM_CPUS_ON_NODE$rf_times" SLURM_TASKS_PER_NODE="$RUNFERRY_TASKS$rf_times"
export SLURM_NTASKS=$((RUNFERRY_NODES * RUNFERRY_TASKS)) SLURM_NTASKS_PER_NODE="$RUNFERRY_TASKS"
export SLURM_NPROCS="$SLURM_NTASKS"
unset SLURM_JOB_GPUS SLURM_GPUS_PER_NODE
[ "$RUNFERRY_GPUS" = 0 ] || export SLURM_JOB_GPUS="$SLURM_STEP_GPUS" SLURM_GPUS_PER_NODE="$RUNFERRY_GPUS"
if [ "$rf_is_batch_like" ]; then # its one task has the CPUs of all that it may start
    export SLURM_CPUS_PER_TASK=$((${SLURM_CPUS_PER_TASK:-$RUNFERRY_TASKS} / RUNFERRY_TASKS))
    # For an srun that is called by its full path, and so is not nested_srun.sh.
    [ -z "$rf_nested_task" ] || export SLURM_OVERLAP=1 SLURM_TASK_PROLOG="$rf_nested_task"
    unset SLURM_CPU_BIND SLURM_CPU_BIND_LIST SLURM_CPU_BIND_TYPE SLURM_CPU_BIND_VERBOSE SLURM_DISTRIBUTION \
        SLURM_TRES_PER_TASK SLURM_MPI_TYPE
fi
unset RUNFERRY_ADDRESSES RUNFERRY_TASKS RUNFERRY_GPUS rf_is_batch_like rf_hold rf_nested_task
