# Runs on the login host, after images.sh. Prints what an image's name stands for now, if that can be told.
rf_curl_login() { printf %s "$rf_login"; }
rf_allows_http() { [[ $APPTAINER_NOHTTPS$ENROOT_ALLOW_HTTP =~ ^(1|[yYtT]) ]]; }

if [ "$rf_image_file" ]; then
    find -L "$rf_image_file" -maxdepth 0 -type f -printf '%s %T@ %C@' # nobody can set the last of these times back
else
    eval "$rf_exports"
    rf_ask_registry "$rf_image_host" "$rf_image_path" "$rf_image_version"
fi
