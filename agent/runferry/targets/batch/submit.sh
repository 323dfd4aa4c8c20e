# Runs submit commands in order, and prints each one's output and exit code. It stops once the scheduler is slow.
for rf_command in "${rf_commands[@]}"; do
    rf_began=$SECONDS
    : "${rf_first:=$SECONDS}"
    eval "$rf_command" 2>&1
    rf_code=$?
    printf '\0%d\0' "$rf_code"
    (((rf_code == 0 || SECONDS - rf_began < rf_slow_seconds) && SECONDS - rf_first < rf_most_seconds)) || break
done
exit 0
