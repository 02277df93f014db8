//! Reserves huge pages for DPDK and SPDK, which are made for them.

use std::fs;

const HUGE_PAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB";
/// For up to eight processes of 256 MiB.
const HUGE_PAGES_NEEDED: u64 = 1024;

/// The pages that we add are given back.
pub struct HugePages {
    total_before: u64,
}

impl HugePages {
    pub fn reserve() -> Self {
        let reserved = Self { total_before: Self::read("nr_hugepages") };
        Self::set_total(
            reserved.total_before + HUGE_PAGES_NEEDED.saturating_sub(Self::read("free_hugepages")),
        );
        assert!(
            Self::read("free_hugepages") >= HUGE_PAGES_NEEDED,
            "the kernel cannot find 2 GiB of huge pages"
        );
        reserved
    }

    fn read(name: &str) -> u64 {
        let text = fs::read_to_string(format!("{HUGE_PAGES}/{name}"))
            .expect("this kernel has no 2 MiB pages");
        text.trim().parse().expect("it is a number")
    }

    fn set_total(count: u64) {
        fs::write(format!("{HUGE_PAGES}/nr_hugepages"), count.to_string())
            .expect("reserving huge pages takes root");
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        Self::set_total(self.total_before);
    }
}
