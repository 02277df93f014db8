# Off Debian, install the tools yourself and pass INSTALL=:
INSTALL = scripts/install-packages.sh
GUEST = target/guest
RELEASE = $(or $(CARGO_TARGET_DIR),target)/release
# A config from guest-driver/linux/config.
KERNEL = built-in
# Network namespaces, loop devices and huge pages take root. Builds never run as root.
AS_ROOT = --config 'target."cfg(unix)".runner = "$(CURDIR)/scripts/as-root.sh"'
# One at a time, because these tests want both of a small machine's cores.
IGNORED_TESTS = cargo test --workspace --locked $(AS_ROOT) --test black-box -- \
	--ignored --test-threads=1 --show-output

.PHONY: build demo test guest-kernel test-guest soak fuzz bench lint guest-tools

build:
	@$(INSTALL) build
	cargo build --release --locked

demo: build $(GUEST)/initramfs
	@cargo run --release --locked $(AS_ROOT) --example demo -- $(RELEASE)/gangway

test: $(GUEST)/initramfs
	@$(INSTALL) build peers firmware
	cargo test --workspace --locked $(AS_ROOT)
ifdef CLOUD_HYPERVISOR
	$(IGNORED_TESTS) cloud_hypervisor::
endif

guest-kernel:
	@$(INSTALL) kernel
	@guest-driver/linux/build.sh $(KERNEL)

test-guest: $(GUEST)/initramfs
	@$(INSTALL) build kernel series-guest
	guest-driver/linux/build.sh checkpatch
	cargo build --release --locked --package gangway-probe
	@scripts/build-series-guest.sh $(GUEST)/series $(KERNEL) $(RELEASE)/probe
	$(IGNORED_TESTS) guest_kernel::$(ONLY)

soak:
	@$(INSTALL) build
	$(IGNORED_TESTS) soak::

fuzz:
	@$(INSTALL) build fuzz
	@scripts/fuzz.sh $(ONLY)

bench: $(GUEST)/initramfs
	@$(INSTALL) build peers
	cargo bench --locked $(AS_ROOT) -- "$(ONLY)"

lint:
	@$(INSTALL) build lint
	cargo fmt --check
	cargo clippy --workspace --all-targets --all-features --locked -- -D warnings
	shellcheck .ci/run scripts/*.sh guest-driver/linux/*.sh

guest-tools:
	@$(INSTALL) guest

$(GUEST)/initramfs: scripts/build-guest.sh scripts/guest-init.sh | guest-tools
	@scripts/build-guest.sh $(GUEST)
