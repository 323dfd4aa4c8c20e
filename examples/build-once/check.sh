# One test. Its arguments are the program and a number.
test "$("$1" "$2")" = $(($2 * $2))
