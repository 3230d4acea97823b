#!/usr/bin/env bash
# Builds an earlier commit, once, and prints the path of its program. It needs the git history.
#
#   build-release.sh [COMMIT]    the default is the last release
set -euo pipefail

readonly RELEASED=24ebd8b

cd "$(dirname "$0")/.."
commit=$(git rev-parse --verify --quiet "${1:-$RELEASED}^{commit}") || {
    echo "build-release: there is no commit ${1:-$RELEASED}; a shallow clone needs git fetch --unshallow" >&2
    exit 1
}
program=$(realpath -m "${CARGO_TARGET_DIR:-target}")/upgrade-from/$commit/moorlb

if [[ ! -x $program ]]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    git archive "$commit" | tar --extract --directory "$work"
    (cd "$work" && cargo build --locked --target-dir "$work/target")
    install -D "$work/target/debug/moorlb" "$program"
fi
echo "$program"
