# Runs commands in order. At the first that does not end in time, it prints the key and that process's id.
# Nobody waits for such a process, so it holds no SSH channel.
probe() { # SECONDS KEY COMMAND...
    local command deadline=$((SECONDS + 5))
    for command in "${@:3}"; do
        exec 3< <(exec 4>&1 </dev/null &>/dev/null; eval "exec $command")
        read -r -t "$1" -u 3
        (($? <= 128)) || { echo "$2 $!"; return; }
        ((SECONDS < deadline)) || return
    done
}
