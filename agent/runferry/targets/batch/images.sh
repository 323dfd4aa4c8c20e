# Keeps images by digest in the workspace, so that each is fetched once. The runtime's file defines
# rf_pull DIGEST FILE, and rf_allows_http, which says whether the site lets the runtime pull without TLS.
# The job asks the registry itself, with its own login, so the cache gives no job what the registry would refuse it.
# An untrusted job reads rf_trusted_images, but what it fetches goes into rf_own_images, a folder of its own scope.

# Sets rf_image to the job's own link to the image, which stays when the cache drops the image.
# If that fails, the runtime pulls the image for this job alone, and gives its own reason for a refusal.
rf_use_cached_image() { # PROGRAM SUFFIX
    local digest name own=$rf_dir/job/private/image-$rf_part.$2 why
    rf_image=
    [ "$rf_image_host" ] && command -v "$1" >/dev/null || return 0
    # Even a digest is asked for, since that proves that the job may read the image.
    if ! digest=$(rf_ask_registry "$rf_image_host" "$rf_image_path" "$rf_image_version" 2>&1); then
        why="its digest could not be learned ($digest)"
    else
        digest=${digest##*$'\n'} # curl reports a try that failed, even if the next one works
        # The name has the repository too: any registry can claim any digest.
        name=$(echo "$rf_image_host/$rf_image_path@$digest $(uname -m)" | sha256sum)
        rm -f "$own"
        (rf_link_image "$digest" "${name%% *}.$2" "$own") && rf_image=$own && : >"$rf_dir/out/image.${digest#*:}" && return
        why="it could not be fetched into the workspace"
    fi
    echo "runferry: the image is pulled for this job alone, since $why"
}

rf_curl_login() { cat "$rf_dir/job/private/curl"; }

# Prints the image's digest, or else the reason. Logins and tokens are on no command line.
rf_ask_registry() { # HOST PATH TAG_OR_DIGEST
    local url=https://$1/v2/$2/manifests/$3 headers challenge realm token service=
    local curl=(curl -q -sSL --proto '=https' --max-time 30 --retry 2)
    if rf_allows_http && ! "${curl[@]}" -I "$url" &>/dev/null; then
        curl+=(--proto +http) url=http${url#https}
    fi
    local accept=application/vnd.oci.image.index.v1+json,application/vnd.oci.image.manifest.v1+json
    accept+=,application/vnd.docker.distribution.manifest.list.v2+json
    accept+=,application/vnd.docker.distribution.manifest.v2+json
    local head=("${curl[@]}" -I -H "Accept: $accept" "$url")
    headers=$("${head[@]}") || return
    challenge=$(grep -i -m 1 '^www-authenticate:' <<<"$headers")
    if [[ ${challenge,,} == *:\ bearer* && $challenge =~ realm=\"(https?://[^\"]+) ]]; then
        realm=${BASH_REMATCH[1]}
        [[ ! $challenge =~ service=\"([^\"]*) ]] || service=${BASH_REMATCH[1]}
        token=$("${curl[@]}" -fgG -K <(rf_curl_login) --data-urlencode "service=$service" \
            --data-urlencode "scope=repository:$2:pull" "$realm") || return
        [[ $token =~ \"(access_)?token\"[[:space:]]*:[[:space:]]*\"([^\"[:space:]]+) ]] || { echo "no token"; return 1; }
        headers=$(echo "header = \"Authorization: Bearer ${BASH_REMATCH[2]}\"" | "${head[@]}" -K -) || return
    elif [ "$challenge" ]; then
        headers=$("${head[@]}" -K <(rf_curl_login)) || return
    fi
    local status
    status=$(grep '^HTTP/' <<<"$headers" | tail -n 1 | cut -d ' ' -f 2)
    [ "$status" = 200 ] || { echo "the registry answered $status"; return 1; }
    [[ $3 != *:* ]] || { echo "$3"; return; }
    [[ ${headers,,} =~ docker-content-digest:\ *(sha256:[0-9a-f]{64}) ]] || { echo "the registry gave none"; return 1; }
    echo "${BASH_REMATCH[1]}"
}

# The lock is a folder, since not every shared file system has flock. It only saves work: a file gets its name in the
# cache when it is complete, so two fetches at once do no harm.
rf_link_image() { # DIGEST NAME OWN
    local file=$rf_own_images/$2 lock=$rf_own_images/$2.lock folder beat seen=none since is_waiting=
    mkdir -p "$rf_own_images" && [ -w "$rf_own_images" ] || return
    while ls "$rf_own_images" >/dev/null; do # the listing makes NFS look again
        for folder in "$rf_trusted_images" "$rf_own_images"; do
            [ -f "$folder/$2" ] && rf_link "$folder/$2" "$3" || continue
            echo "runferry: the image $1 is in the workspace already"
            return
        done
        if mkdir "$lock" 2>/dev/null; then
            [ -f "$file" ] || { rf_fetch_image "$1" "$file" "$3"; return; }
            rmdir "$lock" && rf_link "$file" "$3" # the holder finished just now
            return
        fi
        [ "$is_waiting" ] || echo "runferry: waiting for another job's fetch of the image $1"
        is_waiting=1 beat=$(cat "$lock/beat" 2>/dev/null)
        [ "$beat" = "$seen" ] || seen=$beat since=$SECONDS
        if ((SECONDS - since >= rf_patience)); then
            [ -d "$lock" ] || return # nobody holds it, and yet it cannot be made
            echo "runferry: that fetch has died"
            rm -rf "$lock" || return
            seen=none
        fi
        command -p sleep 0.5
    done
    return 1
}

rf_link() { { ln -f "$1" "$2" 2>/dev/null || ln -sf "$1" "$2"; } && touch -c "$1" && [ -f "$2" ]; }

# Runs in a subshell that holds the lock. The draft lies in the job's folder, and so goes when the job ends.
rf_fetch_image() { # DIGEST FILE OWN
    local fetcher=$BASHPID count=0
    rf_lock=$2.lock rf_holder=$rf_id.$rf_part.$rf_run
    while kill -0 "$fetcher" && echo "$rf_holder-$((++count))" >"$rf_lock/beat"; do command -p sleep 1; done &>/dev/null &
    rf_heart=$!
    trap 'kill "$rf_heart" 2>/dev/null; wait "$rf_heart"; rm -rf "$rf_lock"' EXIT
    trap 'exit 143' TERM
    echo "runferry: fetching the image $1 into the workspace"
    rm -f "$3.draft"
    rf_pull "$1" "$3.draft" && sync "$3.draft" && mv -f "$3.draft" "$2" || { rm -f "$3.draft"; return 1; }
    rf_link "$2" "$3" || return
    rf_bound_images "$2"
}

# Drops the images that were used longest ago, but never the one just fetched, for which others may be waiting.
rf_bound_images() {
    local total size file
    total=$(stat -c %s "$1")
    find "$rf_images" -mindepth 2 -maxdepth 2 -type f -printf '%T@ %s %P\n' | sort -rn | while read -r _ size file; do
        [ "$rf_images/$file" = "$1" ] || (((total += size) <= rf_most_image_bytes)) || rm -f "$rf_images/$file"
    done
    find "$rf_images" -mindepth 2 -maxdepth 2 -type d -name '*.lock' -mtime +0 -exec rm -rf {} + 2>/dev/null
    find "$rf_images" -mindepth 1 -maxdepth 1 -type d -empty -mtime +0 -delete 2>/dev/null
    return 0
}
