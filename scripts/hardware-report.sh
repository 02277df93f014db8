#!/usr/bin/env bash
# Runs the guest tests and the ablation in the guests that $CONFIDENTIAL describes, or else in
# emulated ones, and writes one report. It exits with 1 if either has failed.
# Usage: hardware-report.sh OUTPUT
set -euo pipefail
cd "$(dirname "$0")/.."

output=$1 status=0 left_out=()
tests=${output%.md}-tests.log ablation=${output%.md}-ablation.log
mkdir -p "$(dirname "$output")"

if [[ -n ${CONFIDENTIAL:-} ]]; then
    # A confidential guest cannot be given an older CPU.
    mapfile -t left_out < <(sed -n '/^#\[ignore.*older CPU/ { n; s/^fn \(.*\)() {$/\1/p }' tests/guest_kernel/*.rs)
fi
make test-guest ONLY= SKIP="${left_out[*]}" 2>&1 | tee "$tests" || status=1
make bench-guests ONLY=ablation: 2>&1 | tee "$ablation" || status=1

# Indented, so that Markdown takes none of it for its own.
quote() {
    echo
    sed 's/^/    /'
    echo
}

# Prints a point's row, from the outcome of the test with this name.
point() {
    local verdict
    case $(sed -n "s/^test guest_kernel::.*::$2 \.\.\. //p" "$tests") in
    ok) verdict=$confirmed ;;
    "") verdict="**Not run**" ;;
    *) verdict="**Failed**" ;;
    esac
    echo "| $1 | ${3:-$verdict} |"
}

# Likewise, from whether the ablation's results have this text.
figure() {
    local verdict="**Not measured**"
    if results | grep -F "$2" >/dev/null; then verdict=$measured; fi
    echo "| $1 | $verdict |"
}

results() {
    sed -n '/^Medians of/,$p' "$ablation"
}

# The guest's own kernel says whether its memory is encrypted.
if grep -q '^Memory encryption: "[^"]' "$tests"; then
    kind="The guests' memory was encrypted." confirmed=Confirmed measured="Measured, below"
else
    kind="**No guest had encrypted memory, so this report confirms nothing about SEV-SNP or TDX.**"
    confirmed="Rehearsed only" measured="Rehearsed only"
fi
no_vaes=
if grep -q '^Cipher driver: .*aesni' "$tests"; then no_vaes="**Not run**: the guest's CPU has no VAES"; fi

{
    echo "# gangway on confidential hardware"
    echo
    echo "$kind"
    {
        echo "Commit: $(git describe --always --dirty || echo unknown)"
        echo "Host: $(sed -n '/^model name/ { s/.*: //p; q }' /proc/cpuinfo), Linux $(uname -r)"
        qemu-system-x86_64 --version | sed -n 1p || true
        echo "QEMU's arguments: ${CONFIDENTIAL:-none}"
        grep -E '^(Memory encryption|Cipher driver): ' "$tests" || true
    } | quote
    echo "| Point of the threat model | Outcome |"
    echo "|---|---|"
    point "Devices reach the pool, and the host sees no plaintext" devices_reach_the_pool_and_nothing_else
    point "User space sees the pool as shared" the_library_and_dm_crypt_read_what_the_other_wrote
    point "The VAES drivers work inside the kernel" the_best_cipher_drivers_refuse_a_bit_that_changes "$no_vaes"
    point "kexec copes with the pool" the_kernel_after_a_kexec_has_a_pool_that_works
    point "kdump copes with the pool" a_kdump_kernel_reads_all_memory_and_writes_to_a_disk
    figure "What the saved copy is worth" zero-copy
    figure "What a pool on another NUMA node costs" "another node"
    echo
    echo "## Tests"
    {
        grep '^test ' "$tests" || tail -n 20 "$tests"
        for name in "${left_out[@]}"; do echo "left out, as it takes an older CPU: $name"; done
    } | quote
    echo "## Bytes bounced or copied, as a share of the payload"
    { grep -E '^ *[0-9.]+%  ' "$tests" || echo none; } | quote
    echo "## Ablation"
    { results | grep '' || tail -n 20 "$ablation"; } | quote
} >"$output"

echo "The report is $output. The whole logs lie beside it."
exit $status
