# The address of the step's first node. A list of nodes looks like a[01-04,07]b,c.
RUNFERRY_HEAD=$(echo "$SLURM_STEP_NODELIST" | sed 's/\[\([0-9]*\)[^]]*\]/\1/g; s/,.*//')
case $RUNFERRY_ADDRESSES in *" $RUNFERRY_HEAD="*)
    RUNFERRY_HEAD=${RUNFERRY_ADDRESSES#*" $RUNFERRY_HEAD="} RUNFERRY_HEAD=${RUNFERRY_HEAD%% *}
esac
unset RUNFERRY_ADDRESSES
