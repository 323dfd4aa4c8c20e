# Prints a tar of rf_paths and then "ok". A tar that fails, hangs or grows past rf_most_bytes gets no "ok".
cd "$rf_base" || exit
exec 3< <(exec 2>/dev/null; printf '%s\0' "${rf_paths[@]}" | tar -cf - --null --no-recursion -T - && printf ok)
timeout "$rf_seconds" head -c "$rf_most_bytes" <&3
