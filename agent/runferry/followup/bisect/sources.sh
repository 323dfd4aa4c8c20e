# shellcheck shell=sh
# Prints each folder's commit and remote. The remote's address may hold a token, which must not reach the log.
number=0
printf '%s\n' "$SOURCE_FOLDERS" | while IFS= read -r folder; do
    commit=$(git -c safe.directory='*' -C "$folder" rev-parse HEAD) || commit=''
    remote=$(git -c safe.directory='*' -C "$folder" config remote.origin.url | sed 's|//.*@|//|') || remote=''
    echo "runferry-source $number $commit $remote"
    number=$((number + 1))
done
