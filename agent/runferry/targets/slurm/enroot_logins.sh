# Gives enroot the job's registry logins, which are in the folder rf_enroot_logins.
# enroot looks a login up by the host that issues tokens. That may be another than the registry, as with GitLab, so
# each of rf_login_registries is asked for it.
rf_use_enroot_logins() {
    local file=$rf_enroot_logins/.credentials registry issuer line schemes=(https)
    export ENROOT_CONFIG_PATH=$rf_enroot_logins
    command -v enroot >/dev/null || return 0
    ! rf_allows_http || schemes+=(http)
    for registry in "${rf_login_registries[@]}"; do
        issuer=$(rf_token_issuer "$registry" "${schemes[@]}") || continue
        ! grep -qF "machine $issuer login " "$file" || continue
        line=$(grep -F -m 1 "machine ${registry%:*} login " "$file") && echo "machine $issuer login ${line#* login }" >>"$file"
    done
}

rf_token_issuer() { # REGISTRY SCHEME...
    local scheme headers
    for scheme in "${@:2}"; do
        headers=$(curl -q -sI --connect-timeout 3 --max-time 10 "$scheme://$1/v2/") || continue
        [[ $headers =~ realm=\"https?://([A-Za-z0-9.-]+) ]] && echo "${BASH_REMATCH[1]}"
        return
    done
    return 1
}
