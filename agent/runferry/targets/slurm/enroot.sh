# How enroot, which is behind pyxis, reaches a registry.
rf_pull() { enroot import --output "$2" "docker://$rf_image_host#$rf_image_path:$1"; }
rf_allows_http() { [[ $ENROOT_ALLOW_HTTP =~ ^(1|[yYtT].*)$ ]]; }
