# Off Debian, install the tools yourself and pass INSTALL=:
INSTALL = scripts/install-packages.sh
GUEST = target/guest
# Network namespaces, loop devices and huge pages take root. Builds never run as root.
AS_ROOT = --config 'target."cfg(unix)".runner = "$(CURDIR)/scripts/as-root.sh"'

.PHONY: build demo test bench lint guest-tools

build:
	@$(INSTALL) build
	cargo build --release --locked

demo: build $(GUEST)/initramfs
	@cargo run --release --locked $(AS_ROOT) --example demo -- $(or $(CARGO_TARGET_DIR),target)/release/gangway

test: $(GUEST)/initramfs
	@$(INSTALL) build peers
	cargo test --workspace --locked $(AS_ROOT)

bench:
	@$(INSTALL) build peers
	cargo bench --locked $(AS_ROOT)

lint:
	@$(INSTALL) build lint
	cargo fmt --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck .ci/run scripts/*.sh

guest-tools:
	@$(INSTALL) guest

$(GUEST)/initramfs: scripts/build-guest.sh scripts/guest-init.sh | guest-tools
	@scripts/build-guest.sh $(GUEST)
