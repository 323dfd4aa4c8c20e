# shellcheck shell=sh
# Lets the watchdog find a task's processes, and ask each Python among them for its stack.
rf_offer_stacks() { # FOLDER_OF_SITECUSTOMIZE MARK
    export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$1" rf_attempt="$2"
}
