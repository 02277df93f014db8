# Off Debian, install the tools yourself and pass INSTALL=:
INSTALL = scripts/install-packages.sh
GUEST = target/guest
RELEASE = $(or $(CARGO_TARGET_DIR),target)/release
TOOLS = $(or $(CARGO_TARGET_DIR),target)/guest-tools
# A config from guest-driver/linux/config.
KERNEL = built-in
# For what tenants install. Tests pass guest-tools, which builds faster.
PROFILE = release
BUILT = $(or $(CARGO_TARGET_DIR),target)/$(PROFILE)
DEBIAN_DPDK = target/dpdk-source
# Off Debian, name the source of the DPDK that is installed.
DPDK_SOURCE = $(DEBIAN_DPDK)
# Network namespaces, loop devices and huge pages take root. Builds never run as root.
AS_ROOT = --config 'target."cfg(unix)".runner = "$(CURDIR)/scripts/as-root.sh"'
# One at a time, because these tests want both of a small machine's cores.
IGNORED_TESTS = cargo test --workspace --locked $(AS_ROOT) --test black-box -- \
	--ignored --test-threads=1 --show-output

.PHONY: build install deb guest-deb kernel-deb dpdk-driver demo check check-all test test-package guest-kernel test-guest hardware-report soak fuzz bench bench-stock bench-guests lint guest-tools probe-guest

build:
	@$(INSTALL) build
	cargo build --release --locked --package gangway

# It builds nothing, so that it can run under sudo. It takes PREFIX and DESTDIR.
install:
	@test -x $(RELEASE)/gangway || { echo "Run 'make build' first" >&2; exit 1; }
	packaging/install.sh $(RELEASE)/gangway

deb: build
	@$(INSTALL) deb
	@mkdir -p target
	packaging/build-deb.sh $(RELEASE)/gangway target/gangway.deb

guest-deb:
	@$(INSTALL) build deb
	cargo build --profile $(PROFILE) --locked --package gangway-guest --package gangway-witness
	@mkdir -p target
	packaging/build-guest-deb.sh $(BUILT) target/gangway-guest.deb

# It takes CONFIG, a tenant's own, and LINUX_TREE, the source of a 6.12 or 6.18 kernel.
kernel-deb:
	@$(INSTALL) kernel kernel-deb
	@mkdir -p target
	guest-driver/linux/build-deb.sh target/linux-image-shpool.deb $(if $(CONFIG),"$$CONFIG")

dpdk-driver: $(DPDK_SOURCE)
	cargo build --profile $(PROFILE) --locked --package gangway-dpdk
	guest-driver/dpdk/build.sh $(DPDK_SOURCE) $(BUILT)/libgangway_dpdk.a target/librte_net_gangway.so

demo: build $(GUEST)/initramfs
	@cargo run --locked $(AS_ROOT) --example demo -- $(RELEASE)/gangway

# Leaves out a slow suite that has passed on the same inputs.
check: lint test
	@scripts/slow-suite.sh test-package $(SLOW_SUITES)
	@scripts/slow-suite.sh test-guest $(SLOW_SUITES)

check-all:
	@$(MAKE) check SLOW_SUITES=--always

test: $(GUEST)/initramfs target/tools/promtool target/tools/gangway-24bf047
	@$(INSTALL) build peers firmware operator
	cargo test --workspace --locked $(AS_ROOT) --no-fail-fast
ifdef CLOUD_HYPERVISOR
	$(IGNORED_TESTS) cloud_hypervisor::
endif

test-package: deb $(GUEST)/initramfs
	@$(INSTALL) manual
	@scripts/build-systemd-guest.sh $(GUEST)/initramfs target/gangway.deb $(GUEST)/systemd
	@# Builds the tenant's programs too.
	cargo test --workspace --locked --no-run
	$(IGNORED_TESTS) package::

guest-kernel:
	@$(INSTALL) kernel
	@guest-driver/linux/build.sh $(KERNEL)

# The package comes between the two test kernels, as it shares most with the first.
test-guest: $(GUEST)/initramfs
	@$(INSTALL) build kernel peers series-guest
	guest-driver/linux/build.sh checkpatch
	guest-driver/linux/test-ciphers.sh
	guest-driver/linux/build.sh $(KERNEL)
	@$(MAKE) --no-print-directory kernel-deb guest-deb dpdk-driver PROFILE=guest-tools
	@scripts/build-tenant-disk.sh $(GUEST)/tenant.img target/linux-image-shpool.deb target/gangway-guest.deb
	cargo build --profile guest-tools --locked --package gangway-probe --package gangway-pmd --bins --examples
	@scripts/build-series-guest.sh $(GUEST)/series $(KERNEL) $(TOOLS)/probe $(TOOLS)/gangway-guest \
		$(TOOLS)/examples/echo $(TOOLS)/examples/read_disk
	@scripts/build-dpdk-guest.sh $(GUEST)/dpdk $(DPDK_SOURCE) $(TOOLS)/probe target/librte_net_gangway.so
	$(IGNORED_TESTS) guest_kernel::$(ONLY) $(SKIP:%=--skip %)

# It takes CONFIDENTIAL, QEMU's arguments for an SEV-SNP or TDX guest, and FLAGS for the benchmarks.
hardware-report:
	@scripts/hardware-report.sh target/hardware-report.md

soak:
	@$(INSTALL) build
	$(IGNORED_TESTS) soak::

fuzz:
	@$(INSTALL) build fuzz
	@scripts/fuzz.sh $(ONLY)

bench: dpdk-driver
	@$(INSTALL) build peers
	cargo bench --locked $(AS_ROOT) --bench peers -- "$(ONLY)" $(FLAGS)

# Builds no kernel. ONLY is how a name goes on after "stock: ".
bench-stock: $(GUEST)/initramfs probe-guest
	cargo bench --locked $(AS_ROOT) --bench peers -- "stock: $(ONLY)" --guests $(FLAGS)

bench-guests: $(GUEST)/initramfs probe-guest
	@$(INSTALL) kernel servers
	@scripts/build-servers-guest.sh $(GUEST)/servers $(TOOLS)/probe
	cargo bench --locked $(AS_ROOT) --bench peers -- "$(ONLY)" --guests $(FLAGS)

lint:
	@$(INSTALL) build lint
	cargo fmt --check
	cargo clippy --workspace --all-targets --all-features --locked -- -D warnings
	shellcheck .ci/run scripts/*.sh guest-driver/*/*.sh packaging/*.sh packaging/libvirt-hook packaging/debian/p*

guest-tools:
	@$(INSTALL) guest

probe-guest:
	@$(INSTALL) build guest
	cargo build --profile guest-tools --locked --package gangway-probe --package gangway-guest
	@scripts/build-guest.sh $(GUEST)/probe $(TOOLS)/probe $(TOOLS)/gangway-guest

$(GUEST)/initramfs: scripts/build-guest.sh scripts/guest-init.sh scripts/guest-shell.sh | guest-tools
	@scripts/build-guest.sh $(GUEST)

# Unpacked and not installed, since Debian 12 has it only in the server's package.
target/tools/promtool:
	@mkdir -p $(@D)
	@cd $(@D) && $(CURDIR)/scripts/download-package.sh 'prometheus\|promtool' && \
		dpkg-deb --fsys-tarfile prom*.deb | tar -x --strip-components=3 ./usr/bin/promtool && rm prom*.deb

$(DEBIAN_DPDK):
	@$(INSTALL) build dpdk
	@scripts/download-dpdk.sh $@

# A release, from which the tests upgrade.
target/tools/gangway-%:
	@$(INSTALL) build
	@scripts/build-release.sh $* $@
