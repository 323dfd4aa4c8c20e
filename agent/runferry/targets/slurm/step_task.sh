# shellcheck shell=sh
# A step's part of task.sh: the address of its first node. A list of nodes looks like a[01-04,07]b,c.
if [ "$RUNFERRY_NODES" = 1 ]; then
    RUNFERRY_HEAD=$(uname -n)
else
    RUNFERRY_HEAD=$(echo "$SLURM_STEP_NODELIST" | sed 's/\[\([0-9]*\)[^]]*\]/\1/g; s/,.*//')
    case $RUNFERRY_ADDRESSES in *" $RUNFERRY_HEAD="*)
        RUNFERRY_HEAD=${RUNFERRY_ADDRESSES#*" $RUNFERRY_HEAD="}
        RUNFERRY_HEAD=${RUNFERRY_HEAD%% *}
        ;;
    esac
fi
unset RUNFERRY_ADDRESSES
