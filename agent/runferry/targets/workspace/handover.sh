# Packs files of the folder rf_work into rf_archive, as the daemon would from its own copy of them.
set -e -o pipefail
umask 022
new=$rf_archive.$BASHPID
trap 'rm -rf "$new" "$new.tree"' EXIT
mkdir -p "$new.tree"
cd "$new.tree"
printf '%s\0' "${rf_folders[@]}" | xargs -0 mkdir -p
for index in "${!rf_links[@]}"; do ln -s -- "${rf_link_targets[index]}" "$rf_top/${rf_links[index]}"; done
tar -cf "$new" -b 2048 --mtime="@$rf_time" "${rf_folders[0]}"
printf '%s\0' "${rf_files[@]}" | tar -rf "$new" -b 2048 --mtime="@$rf_time" --mode=a-st --hard-dereference \
    --transform="s,^,$rf_top/,S" -C "$rf_work" --null --no-recursion -T -
mv "$new" "$rf_archive"
