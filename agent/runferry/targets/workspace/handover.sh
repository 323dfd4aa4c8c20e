# Gathers files of the folder rf_work in the folder rf_archive, which is laid out like the daemon's archive of them.
set -e -o pipefail
umask 022
new=$rf_archive.$BASHPID
trap 'rm -rf "$new" "$new.linked"' EXIT
mkdir -p "$new"
cd "$new"
printf '%s\0' "${rf_folders[@]}" | xargs -0 mkdir -p
for index in "${!rf_links[@]}"; do ln -s -- "${rf_link_targets[index]}" "$rf_top/${rf_links[index]}"; done
cd "$rf_work"
copy() { xargs -0r cp -P --parents --remove-destination "$@" -t "$new/$rf_top" --; }
gather() { printf '%s\0' "${rf_files[@]}" | copy "$@"; }
# Hard links spare a copy, but some file systems have none between folders.
if [ "$rf_may_link" ] && gather -l 2>/dev/null; then
    # A file with a third name, as in a cache, may be written through that name later. So it is copied after all.
    find "$new/$rf_top" -type f -links +2 -printf '%P\0' >"$new.linked"
    (umask 0 && copy <"$new.linked")
else
    (umask 0 && gather)
fi
rm -rf "$rf_archive" # what a try before a restart made
mv -T "$new" "$rf_archive"
