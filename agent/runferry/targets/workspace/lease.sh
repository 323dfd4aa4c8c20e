# Takes or renews the lease that keeps a second daemon off a workspace. If another holds it, this prints who.
# Each taking or renewal makes the next numbered link, which only one contender can do, on NFS too.
# Time is the host's, so the daemons' clocks need not agree. Jobs can write to the folder, so whatever
# in it is not a possible lease is passed over.
[ -d lease ] && [ ! -L lease ] || rm -f lease
mkdir -p lease || exit
[ -r lease ] && [ -w lease ] && [ -x lease ] || chmod u+rwx lease
cd lease || exit
number='[1-9][0-9]{0,14}'
# Sets `last` and `lease` to the name and text of the latest lease, and `junk` to the numbers that are none.
latest() {
    last=0 lease='' junk=' '
    for name in [1-9]*; do
        [[ $name =~ ^$number$ ]] || continue
        text=$(readlink "$name") now=$(date +%s)
        if [[ $text =~ ^($number)\ . ]] && ((BASH_REMATCH[1] <= now + rf_most_seconds + 1)); then
            ((name < last)) || last=$name lease=$text
        elif [ "$text" ] || [ -e "$name" ]; then
            junk="$junk$name "
        fi
    done
}
for _ in 1 2 3 4 5; do
    latest
    now=$(date +%s) previous=$last next=$((last + 1))
    if [ "$lease" ] && [ "${lease%% *}" -gt "$now" ] && [ "${lease#* }" != "$rf_holder" ]; then
        echo "${lease#* }"
        exit "$rf_held_code"
    fi
    while [[ $junk == *" $next "* ]]; do next=$((next + 1)); done
    [[ $next =~ ^$number$ ]] || { rm -f "$last"; continue; }
    ln -s "$((now + rf_seconds)) $rf_holder" "$next" || continue
    latest
    [ "$last" = "$next" ] || continue
    for name in [1-9]*; do
        [[ $name =~ ^$number$ ]] || continue
        if ((name < previous)) || [[ $junk == *" $name "* ]]; then rm -f "$name" 2>/dev/null; fi
    done
    exit 0
done
exit 1
