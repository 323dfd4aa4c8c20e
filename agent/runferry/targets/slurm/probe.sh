# What `doctor` runs on a compute node. It prints a word for each test that passes.
echo +started
[ -f "$rf_probe" ] && echo seen >>"$rf_probe" && echo +workspace
set -e
eval "$rf_setup"$'\n:'
set +e
echo +setup
command -v apptainer >/dev/null && echo +apptainer
srun --help 2>&1 | grep -q -e --container-image && echo +pyxis
exit 0
