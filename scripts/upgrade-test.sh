#!/usr/bin/env bash
# Builds an earlier commit and this checkout, and upgrades a lab cluster from the one to the other under traffic.
#
#   upgrade-test.sh [COMMIT]    the default is the last release
#
# With UPDATE_RELEASED=1 it records that commit as the fixtures of crates/moorlb/tests/compat instead.
# It needs the git history and the tools of scripts/setup.sh. The builds run as you, and the lab as root.
set -euo pipefail

cd "$(dirname "$0")/.."
MOORLB_RELEASED_BINARY=$(scripts/build-release.sh "$@")

as_root=()
((EUID == 0)) || as_root=(--config "target.'cfg(unix)'.runner = 'sudo -E'")
export MOORLB_RELEASED_BINARY
cargo test --locked --workspace "${as_root[@]}" --test compat a_cluster -- --nocapture
