# Off Debian, install the tools yourself and pass INSTALL=:
INSTALL = scripts/install-packages.sh
GUEST = target/guest
RELEASE = $(or $(CARGO_TARGET_DIR),target)/release
# A config from guest-driver/linux/config.
KERNEL = built-in
# Network namespaces, loop devices and huge pages take root. Builds never run as root.
AS_ROOT = --config 'target."cfg(unix)".runner = "$(CURDIR)/scripts/as-root.sh"'

.PHONY: build demo test guest-kernel test-guest bench lint guest-tools

build:
	@$(INSTALL) build
	cargo build --release --locked

demo: build $(GUEST)/initramfs
	@cargo run --release --locked $(AS_ROOT) --example demo -- $(RELEASE)/gangway

test: $(GUEST)/initramfs
	@$(INSTALL) build peers firmware
	cargo test --workspace --locked $(AS_ROOT)

guest-kernel:
	@$(INSTALL) kernel
	@guest-driver/linux/build.sh $(KERNEL)

# One test at a time, because the host's scans and races want a core of their own.
test-guest: $(GUEST)/initramfs
	@$(INSTALL) build kernel series-guest
	guest-driver/linux/build.sh checkpatch
	cargo build --release --locked --package gangway-probe
	@scripts/build-series-guest.sh $(GUEST)/series $(KERNEL) $(RELEASE)/probe
	cargo test --workspace --locked $(AS_ROOT) --test black-box -- \
		--ignored --test-threads=1 --show-output guest_kernel::$(ONLY)

bench: $(GUEST)/initramfs
	@$(INSTALL) build peers
	cargo bench --locked $(AS_ROOT) -- "$(ONLY)"

lint:
	@$(INSTALL) build lint
	cargo fmt --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck .ci/run scripts/*.sh guest-driver/linux/*.sh

guest-tools:
	@$(INSTALL) guest

$(GUEST)/initramfs: scripts/build-guest.sh scripts/guest-init.sh | guest-tools
	@scripts/build-guest.sh $(GUEST)
