# shellcheck shell=sh
matching() { # RULES, one a line, as model/common/globs.py makes them: pass on the paths whose last match takes them
    rules=$1 awk 'BEGIN { count = split(ENVIRON["rules"], rule, "\n") }
        { for (n = count; n; n--) if ($0 ~ substr(rule[n], 2)) { if (rule[n] ~ /^[+]/) print; break } }'
}
