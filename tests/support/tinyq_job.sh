# tinyq's part of a batch script. It has one node, and starts one task.
rf_identify() { rf_id=$TINYQ_JOB; }
rf_prepare() { export RUNFERRY_NODES=1 RUNFERRY_HEAD=127.0.0.1; }
rf_launch() { exec "$@"; }
rf_on_each_node() { "$@"; }
