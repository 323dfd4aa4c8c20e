# shellcheck shell=sh
# Runs the script in $0. An exec that stays silent for minutes counts as broken, so empty lines are printed beside it.
while sleep 60 >/dev/null 2>&1; do echo; done &
sh -c "$0"
code=$?
kill $!
exit $code
