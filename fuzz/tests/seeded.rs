//! Each target on the same random inputs, every time.

use arbitrary::Unstructured;
use gangway_rig::random_bytes;

const INPUTS: u64 = 3000;

fn run(name: &str) {
    let mut target = gangway_fuzz::target(name).unwrap();
    let reaches_the_work =
        |&seed: &u64| target(&mut Unstructured::new(&random_bytes(seed, 4096))) == Ok(true);
    let count = (0..INPUTS).filter(reaches_the_work).count() as u64;
    assert!(count > INPUTS / 20, "only {count} inputs got past the checks");
}

#[test]
fn rings() {
    run("rings");
}

#[test]
fn messages() {
    run("messages");
}

#[test]
fn block() {
    run("block");
}

#[test]
fn packets() {
    run("packets");
}

#[test]
fn rules() {
    run("rules");
}

#[test]
fn qcow2() {
    run("qcow2");
}

#[test]
fn sealed() {
    run("sealed");
}
