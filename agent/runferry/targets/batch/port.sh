# Sets RUNFERRY_PORT to a port that nothing on this node uses, and that no other job gets while this shell lives.
# A UDP socket that points at the port, and sends nothing, reserves it: every user's jobs see that in /proc/net.
rf_reserve_port() {
    local tries users
    for ((tries = 0; tries < 50; tries++)); do
        export RUNFERRY_PORT=$((20000 + RANDOM % 9000)) # below the ports that the kernel and Kubernetes hand out
        exec 6>"/dev/udp/127.0.0.1/$RUNFERRY_PORT" || return
        printf -v users ':%04X ' "$RUNFERRY_PORT"
        users=$(command -p cat /proc/net/{tcp,tcp6,udp} | command -p grep -c "$users")
        ((users > 1)) || return
    done
} 2>/dev/null
