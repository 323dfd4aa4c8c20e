# What the jobs' user can do to the daemon's files. Prints that user's name, and then the lines below.
# A digest or an inode tells the daemon's own file from another of that path on another machine.

id -nu 2>/dev/null || id -u

for file in "${rf_keys[@]}"; do
    sha256sum <"$file"
done 2>/dev/null

# A file can be replaced by whoever owns it or may write it, or any folder above it that is not sticky.
for file in "${rf_guarded[@]}"; do
    path=$file
    while [ -n "$path" ]; do
        if [ -O "$path" ] || { [ -w "$path" ] && [ ! -k "$path" ]; }; then
            stat -c 'writes %i %Y' -- "$file"
            break
        fi
        path=${path%/*}
    done
done 2>/dev/null
true
