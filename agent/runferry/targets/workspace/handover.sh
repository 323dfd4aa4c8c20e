# Gathers files of the folder rf_work in the folder rf_archive, which is laid out like the daemon's archive of them.
set -e -o pipefail
umask 022
new=$rf_archive.$BASHPID
trap 'rm -rf "$new"' EXIT
mkdir -p "$new"
cd "$new"
printf '%s\0' "${rf_folders[@]}" | xargs -0 mkdir -p
for index in "${!rf_links[@]}"; do ln -s -- "${rf_link_targets[index]}" "$rf_top/${rf_links[index]}"; done
cd "$rf_work"
gather() { printf '%s\0' "${rf_files[@]}" | xargs -0 cp -P --parents --remove-destination "$@" -t "$new/$rf_top" --; }
# Hard links spare a copy, but some file systems have none between folders.
{ [ "$rf_may_link" ] && gather -l 2>/dev/null; } || (umask 0 && gather)
rm -rf "$rf_archive" # what a try before a restart made
mv -T "$new" "$rf_archive"
