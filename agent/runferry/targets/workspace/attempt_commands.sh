# Runs rf_commands in a process that nobody waits for, and passes on their replies while they come in time.
exec 3< <(
    exec 2>&1 </dev/null
    for rf_command in "${rf_commands[@]}"; do
        eval "$rf_command"
        printf '\0%s\0' $? || exit
    done
)
printf '%s\0' $!
for seconds in "${rf_limits[@]}"; do
    IFS= read -r -d '' -t "$seconds" -u 3 text && read -r -d '' -u 3 code || break
    printf '%s\0%s\0' "$text" "$code"
done
