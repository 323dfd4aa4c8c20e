# shellcheck shell=sh
# Lets the watchdog find a task's processes, and ask each Python among them for its stack.
rf_offer_stacks() { # FOLDER_OF_SITECUSTOMIZE MARK HAS_LIMIT_ON_SILENCE
    export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$1" rf_attempt="$2"
    [ -z "$3" ] || export PYTHONFAULTHANDLER="${PYTHONFAULTHANDLER-1}" # for rf_abort_other_pythons
}
