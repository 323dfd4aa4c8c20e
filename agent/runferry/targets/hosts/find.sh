# Prints the id of the process that runs rf_finds, and then its rows. Each of them ends with NUL.
# It does not wait for that process, so a listing that hangs holds no SSH channel.
[ -e "$rf_base" ] || rf_base=/dev # no root is in /dev
cd "$rf_base" || exit
exec 3< <(
    exec 2>&1
    eval "$rf_finds"
)
printf '%s\0' $!
timeout "$rf_seconds" cat <&3 2>/dev/null | head -z -n "$rf_rows"
