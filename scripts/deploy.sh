#!/usr/bin/env bash
# An example pipeline: quantize, gate, and only then point RELEASES/current at the result.
#
#     MAX_KL=0.1 scripts/deploy.sh RECIPE RELEASES VERSION
set -uo pipefail
recipe=$1 releases=$2 version=$3

for attempt in 1 2 3; do
    # A retry is safe: a finished output from the same inputs is kept, and an unfinished one never appears.
    wq awq "$recipe" --output "$releases/$version" --max-kl "${MAX_KL:-0.1}"
    status=$?
    [ $status -eq 1 ] && [ $attempt -lt 3 ] || break
    echo "attempt $attempt failed; trying again" >&2
    sleep $((attempt * 10))
done

case $status in
    0) ln -sfn -- "$version" "$releases/current" && echo "released $version" >&2; exit ;;
    2) echo "the recipe or its inputs need fixing" >&2 ;;
    3) echo "not good enough; the current release stays" >&2 ;;
    *) echo "failed or interrupted; the current release stays" >&2 ;;
esac
exit $status
