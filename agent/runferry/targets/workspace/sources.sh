# Keeps a git store for each repository and level of trust, and makes from it the folder that jobs copy a source from.
# The store has objects/, and in `tips` the commits and tags that it holds whole. It is only a cache.

# Prints "staged" if the request has its source now. Otherwise "git" if this host has one, and the store's tips.
ask_store() {
    local twin
    mkdir -p "${rf_destination%/*}" || return
    for twin in requests/*/source-*.gz/"key-$rf_key"; do # another request may have the same source
        [ ! -e "$rf_destination" ] && [ -e "$twin" ] || continue
        cp -RPl "${twin%/*}" "$rf_incoming" 2>/dev/null && # which may be half deleted, so the key's file has a count
            [ "$(count_incoming)" = "$(cat "$twin")" ] && mv "$rf_incoming" "$rf_destination"
        rm -rf "$rf_incoming"
    done
    [ ! -e "$rf_destination" ] || { echo staged; return; }
    mkdir "$rf_incoming" || return
    git -C / version >/dev/null 2>&1 || return 0
    echo git
    cat "$rf_store/tips" 2>/dev/null
    return 0
}

count_incoming() { find "$rf_incoming" ! -name "key-$rf_key" | wc -l; }

publish() { count_incoming >"$rf_incoming/key-$rf_key" && mv "$rf_incoming" "$rf_destination"; }

# Leaves N.tar with the files of each repository, and source/ with all else. A store that fails is deleted.
check_out_from_store() {
    (set -e; cd "$rf_incoming"; make_checkout "$rf_store")
    local code=$?
    [ "$code" = 0 ] || { rm -rf "$rf_store" "$rf_incoming"; return "$code"; }
    publish && evict_stores
}

make_checkout() { # STORE
    local pack number=0 top sha writer
    export HOME=/dev/null XDG_CONFIG_HOME=/dev/null GIT_CONFIG_NOSYSTEM=1 GIT_ATTR_NOSYSTEM=1
    git init -q --bare --template= git
    mkdir -p git/info "$1/objects/pack"
    echo '* -export-ignore -export-subst' >git/info/attributes
    export GIT_OBJECT_DIRECTORY=$1/objects GIT_DIR=git
    tar -xmzf metadata.tar.gz --no-same-owner
    for pack in *.pack; do
        [ ! -e "$pack" ] || git "${rf_settings[@]}" index-pack --stdin --fix-thin <"$pack" >/dev/null
    done
    for top in "${rf_tops[@]}"; do
        GIT_DIR=$top/.git
        sha=$(git rev-parse HEAD)
        GIT_DIR=git git "${rf_settings[@]}" archive --prefix="$top/" "$sha" >"$number.tar" &
        writer=$! number=$((number + 1))
        git read-tree HEAD
        git "${rf_settings[@]}" pack-objects -q --all --window=0 --delta-base-offset \
            "$(git rev-parse --git-dir)/objects/pack/pack" </dev/null >/dev/null
        wait "$writer"
        { echo "$sha"; git for-each-ref --format='%(objectname)'; } >>git/tips
    done
    update_store "$1"
    rm -rf git metadata.tar.gz ./*.pack
}

# A store that has grown far beyond this checkout starts again from the checkout's own packs.
update_store() { # STORE
    local packs=("$1"/objects/pack/*.pack)
    if ((${#packs[@]} > rf_most_packs + ${#rf_tops[@]} || $(kilobytes "$1") > 2 * $(kilobytes source) + rf_spare_kb)); then
        rm -f "$1"/tips "$1"/objects/pack/*
        find source/.git -path '*/objects/pack/pack-*' -exec cp -f {} "$1/objects/pack" \;
    fi
    [ ! -e "$1/tips" ] || cat "$1/tips" >>git/tips
    sort -u git/tips >"$1/tips.new"
    mv "$1/tips.new" "$1/tips"
}

kilobytes() { { du -sk "$1" 2>/dev/null; echo 0; } | head -n 1 | cut -f 1; }

# Those that were used longest ago go first.
evict_stores() {
    local name total=0
    cd "${rf_store%/*}" || return
    # shellcheck disable=SC2045 # the names are the daemon's own, and have no spaces
    for name in $(ls -t); do
        total=$((total + $(kilobytes "$name")))
        ((total <= rf_most_kb)) || rm -rf "$name"
    done
}
