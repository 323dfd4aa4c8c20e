# shellcheck shell=sh
# Housekeeping in the folder that holds a target's caches. A call of one of these functions follows.
[ -d "$rf_caches" ] || exit 0
cd "$rf_caches" || exit

# `du` complains of files that a running job removes meanwhile, so only its total counts.
measure() { du -sk "./$1" 2>/dev/null || :; }

# One rename, so that no job ever finds half a cache.
move_away() { [ ! -e "./$1" ] || { mkdir -p .removed && mv "./$1" ".removed/$2"; }; }

# Jobs leave read-only folders, as Go and Bazel do.
purge() {
    rm -rf .removed/* 2>/dev/null && return
    find .removed -type d ! -perm -700 -exec chmod u+rwx {} \;
    rm -rf .removed/*
}

owners_of_removed() { find .removed -type d -exec stat -c %u {} + 2>/dev/null | sort -u; }
