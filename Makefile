# Each target installs what it needs first (scripts/setup.sh). Builds run as you; only the lab runs as root.

export PATH := /var/cache/moorlb-lab/bin:$(or $(CARGO_HOME),$(HOME)/.cargo)/bin:$(PATH)
# Most end-to-end tests start a cluster of their own.
export RUST_TEST_THREADS ?= 3

ifneq ($(shell id -u),0)
AS_ROOT := --config "target.'cfg(unix)'.runner = 'sudo -E'"
WHY_ROOT := @echo "The lab makes network namespaces, which needs root: sudo may ask for your password."
endif

OUT := $(or $(CARGO_TARGET_DIR),target)
SUDO := $(if $(AS_ROOT),sudo)
# ARCH=arm64 builds the images and the tarball for arm64 on a machine of another kind.
ifeq ($(ARCH),arm64)
PACKED := $(OUT)/aarch64-unknown-linux-gnu
PACKAGE := SYSROOT=/var/cache/moorlb-lab/roots/arm64 scripts/package.sh
else
PACKED := $(OUT)
PACKAGE := scripts/package.sh
endif

SCRIPTS = .ci/run $(shell find scripts crates -name '*.sh')

.PHONY: help demo demo-up test test-kernels test-networks fuzz lint bench chaos image tarball package-test upgrade-test crds setup demo-build release-build
.NOTPARALLEL:

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: demo-build ## Show MoorLB on a three-node cluster, then remove the cluster
	$(WHY_ROOT)
	@$(SUDO) $(OUT)/demo/demo

demo-up: demo-build ## The same, but stay up for kubectl and curl until Ctrl-C
	$(WHY_ROOT)
	@$(SUDO) $(OUT)/demo/demo --stay

test: lint ## Run the linters and every test but the long matrices; TEST="--test nodes" narrows the tests
	$(WHY_ROOT)
	cargo test --locked --workspace --no-fail-fast $(AS_ROOT) $(TEST) -- --skip matrix::

test-kernels: setup ## Run a node on every kernel, link type and processor in docs/limits.md; TEST=bond narrows them
	@scripts/setup.sh kernels
	$(MAKE) image ARCH=arm64
	$(WHY_ROOT)
	MOORLB_ARM64_IMAGE=$(abspath $(OUT))/aarch64-unknown-linux-gnu/moorlb-image.tar \
		cargo test --locked --workspace $(AS_ROOT) --test kernels -- $(TEST)

test-networks: setup ## Run the whole table of hosts, networks and routers; TEST=firewall narrows it
	$(WHY_ROOT)
	cargo test --locked --workspace --no-fail-fast $(AS_ROOT) --test networks --test bgp --test direct --test addresses -- $(TEST)

fuzz: setup ## Give every parser at least ten times the damaged input that `make test` does
	$(WHY_ROOT)
	FUZZ_SCALE=10 cargo test --locked --workspace $(AS_ROOT) --test fuzz
	FUZZ_SCALE=10 PROPTEST_CASES=40000 cargo test --locked --workspace $(AS_ROOT) --lib --test election -- damage any_body any_datagram

lint: setup ## Check formatting, clippy, shell scripts and the dependencies' licences
	cargo fmt --all --check
	shellcheck $(SCRIPTS)
	cargo deny --locked --workspace check --hide-inclusion-graph bans licenses sources
	cargo clippy --locked --workspace --all-targets -- -D warnings

bench: setup ## Run every benchmark; BENCH="nodes --quick" narrows them
	cargo build --locked --workspace --release
	$(WHY_ROOT)
	$(SUDO) $(OUT)/release/bench $(BENCH)

chaos: setup ## Break a cluster for 30 minutes; CHAOS="--seed 7 --minutes 5" repeats or shortens a run
	cargo build --locked --workspace --release
	$(WHY_ROOT)
	released=$$(scripts/build-release.sh) && $(SUDO) $(OUT)/release/chaos --upgrade-from "$$released" $(CHAOS)

image: release-build ## Write target/moorlb-image.tar and, for k3d, target/moorlb-edge-image.tar
	$(PACKAGE) images $(PACKED)/release/moorlb $(PACKED)
	@test $$(stat --format=%s $(PACKED)/moorlb-image.tar) -le $$((30 << 20)) || { echo "The image is over 30 MiB."; exit 1; }

tarball: release-build ## Write the release tarball, with its systemd unit, into target/
	$(PACKAGE) tarball $(PACKED)/release/moorlb $(OUT)

package-test: setup image ## Run the install tests on the release build that `cargo install` makes of the last commit
	cargo install --locked --force --git file://$(CURDIR) --rev $$(git rev-parse HEAD) --target-dir $(OUT) --root $(OUT)/installed moorlb
	$(WHY_ROOT)
	MOORLB_BINARY=$(abspath $(OUT))/installed/bin/moorlb cargo test --locked --workspace $(AS_ROOT) --test install

upgrade-test: setup ## Build the last release, and upgrade a lab cluster from it under traffic
	$(WHY_ROOT)
	scripts/upgrade-test.sh

crds: ## Write the chart's CRDs from the code
	cargo build --locked --workspace
	$(OUT)/debug/moorlb manifests --crds >deploy/crds/moorlb.yaml

setup: ## Only install the tools
	@scripts/setup.sh

release-build:
ifeq ($(ARCH),arm64)
	@scripts/setup.sh arm64
	scripts/build-arm64.sh
else
	@scripts/setup.sh image
	cargo build --locked --release
endif

demo-build:
	@echo "==> Checking for Rust, Kubernetes' programs and the other tools"
	@scripts/setup.sh demo
	@echo "==> Building MoorLB and the demo. The first time, that takes about two minutes on two cores"
	@cargo build --locked --profile demo --workspace --bin moorlb --bin demo
