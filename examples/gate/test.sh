#!/bin/sh
# Stands in for one shard of a test suite. Its arguments are the build's folder, the shard and the report to write.
set -eu
failure=
[ "$("$1/square" "$2")" = $(($2 * $2)) ] || failure='<failure message="the square is wrong"/>'
echo "<testsuite><testcase name='test_square[$2]'>$failure</testcase></testsuite>" >"$3"
