# A task's own srun would wait for room that the tasks never give up. So the tasks get one that waits only briefly.
rf_bin=$rf_dir/job/bin.$rf_part
mkdir -p "$rf_bin" && printf '#!/bin/bash\nexec %q --immediate=3 "$@"\n' "$(command -v srun)" >"$rf_bin/srun" || exit
chmod +x "$rf_bin/srun"

rf_after+=" rf_explain_nested_step"
rf_explain_nested_step() {
    [ "$rf_code" != 0 ] || return
    ! tail -qc 8192 "$rf_dir"/out/*.log | grep -aq '^srun: error: Unable to create step.*busy' ||
        echo "runferry: $rf_launch_hint"
}
