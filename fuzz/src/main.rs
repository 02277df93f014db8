//! Runs the target that `FUZZ_TARGET` names under libFuzzer.

#![no_main]

use std::cell::RefCell;

use gangway_fuzz::Target;

thread_local! {
    static TARGET: RefCell<Target> = {
        let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
        gangway_fuzz::target(&name).expect("FUZZ_TARGET names no target").into()
    };
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // An input that ends early is no finding.
    let _ = TARGET.with_borrow_mut(|target| target(&mut arbitrary::Unstructured::new(input)));
});
