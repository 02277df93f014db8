//! A host that replays blocks, rolls the disk back, and boots a second copy.

use super::*;

/// Writes to two blocks in turn, and has the host undo only the first write.
fn undo_the_first_of_two_writes(
    lab: &Lab,
    guest: &mut Guest,
    device: &str,
    [open, close]: [&str; 2],
) {
    let [before, between, mut after] =
        [&[(0, "old"), (5000, "old")][..], &[(0, "new")], &[(5000, "new")]].map(|writes| {
            guest.run(open);
            writes.iter().for_each(|(block, word)| _ = guest.run(&put(device, *block, word)));
            guest.run(close);
            lab.store()
        });
    for ((before, between), after) in
        before.chunks(512).zip(between.chunks(512)).zip(after.chunks_mut(512))
    {
        if between == after {
            after.copy_from_slice(before);
        }
    }
    lab.set_store(2, &after);
}

#[test]
fn a_replay_that_dm_integrity_accepts_is_refused() {
    let lab = Lab::new();
    let mut guest = lab.boot(2, GuestConfig::BARE);
    guest.run("modprobe -a dm-crypt dm-integrity aesni-intel algif_skcipher algif_aead");
    guest.format_luks("/dev/vdb", "--cipher aes-gcm-random --integrity aead --key-size 256 --sector-size 4096 --integrity-no-journal --integrity-no-wipe");
    let (device, open) = (
        "/dev/mapper/secret",
        "echo passphrase | cryptsetup open --integrity-no-journal /dev/vdb secret",
    );
    undo_the_first_of_two_writes(&lab, &mut guest, device, [open, "cryptsetup close secret"]);
    guest.run(open);
    assert_eq!([0, 5000].map(|block| guest.run(&get(device, block))), ["old", "new"]);
    guest.run("cryptsetup close secret");

    assert_fails(&mut guest, "gangway-guest disk format /dev/vdb --key /tmp/key", "it holds data");
    format(&mut guest, "--force");
    undo_the_first_of_two_writes(&lab, &mut guest, DEVICE, [OPEN, CLOSE]);
    assert_fails(&mut guest, OPEN, "was changed or replayed");

    // While the disk is open, not even all of it can be rolled back.
    format(&mut guest, "--force");
    assert!(guest.run(OPEN).contains("the host can roll back this whole disk"));
    guest.run(&format!("{}; {}", put(DEVICE, 6, "other"), put(DEVICE, 7, "old")));
    let old = lab.store();
    guest.run(&put(DEVICE, 7, "new"));
    lab.set_store(2, &old);
    assert_eq!(guest.run(&format!("! {}", get(DEVICE, 7))), "");
    assert_eq!(guest.run(&get(DEVICE, 6)), "other");
    guest
        .run("dmesg | grep 'gangway-guest: data: block 7 of the disk, .* was changed or replayed'");
    guest.run("gangway-guest disk status | grep 'failed checks: [1-9]'");
    assert_fails(&mut guest, "gangway-guest disk verify data", "cannot be read: 1.");
}

#[test]
fn the_witness_refuses_a_rollback_and_a_second_copy_and_an_outage_loses_nothing() {
    let lab = Lab::new();
    let (mut witness, mut first) = (lab.start_witness(), lab.boot(2, GuestConfig::BARE));
    let give_key = format(&mut first, &format!("--witness {}", lab.witness_address));
    first.run(&format!("{OPEN}; {}; {CLOSE}", put(DEVICE, 0, "old")));
    let backup = lab.store();
    first.run(&format!("{OPEN}; {}; {CLOSE}", put(DEVICE, 0, "new")));
    lab.set_store(2, &backup);
    assert_fails(&mut first, OPEN, "rolled back: it is at sequence number 1, and the witness at 2");
    let restore = "gangway-guest disk restore /dev/vdb --key /tmp/key";
    assert_fails(&mut first, restore, "add --accept 1");
    first.run(&format!("{restore} --accept 1"));

    witness.kill();
    assert_fails(&mut first, OPEN, "the witness cannot be reached");
    witness = lab.start_witness();
    first.run(OPEN);
    witness.kill();
    first.run(&format!("({}; touch /tmp/flushed) >/dev/null 2>&1 &", put(DEVICE, 1, "waited")));
    first.run(
        "until gangway-guest disk status data | grep 'waiting for the witness'; do sleep 0.1; done",
    );
    assert_eq!(first.run(&format!("test ! -e /tmp/flushed; {}", get(DEVICE, 0))), "old");
    let _witness = lab.start_witness();
    first.run("until test -e /tmp/flushed; do sleep 0.1; done");

    lab.set_store(3, &lab.store());
    let mut second = lab.boot(3, GuestConfig::BARE);
    second.run(&format!("{give_key}; {OPEN}"));
    assert_fails(&mut first, &put(DEVICE, 1, "first"), "Input/output error");
    first.run("gangway-guest disk status | grep 'stopped, because .* another copy of the guest'");
    assert_fails(&mut first, CLOSE, "another copy of the guest");
    assert_eq!(second.run(&get(DEVICE, 1)), "waited");
    second.run(&put(DEVICE, 1, "second"));
}
