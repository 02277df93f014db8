//! A sealed disk whose store is rewritten. Whatever opens must hold what was written.

use gangway_sealed::{Block, Identity, MemoryStore, Mode, format, open};

use crate::{Target, garble};

/// Enough for a map of two levels.
const BLOCKS: u64 = 200;

pub fn target() -> Target {
    let (identity, original) = (Identity::random(BLOCKS), MemoryStore::new(2000));
    let contents = |index: u64| Block([index as u8; 4096]);
    format(Box::new(original.clone()), &identity, None).expect("the store is honest");
    let reopen = move |store: &MemoryStore| open(Box::new(store.clone()), &identity, Mode::Local);
    let mut disk = reopen(&original).expect("the store is honest");
    // Each head from here on leads to the same contents, through a map and a log.
    for index in (0..BLOCKS).step_by(20).cycle().take(1100) {
        disk.write(&mut [(index, &mut contents(index))]).expect("the store is honest");
        if index == 0 && disk.sequence() > 0 {
            disk.flush(disk.mark()).expect("the store is honest");
        }
    }
    // Most blocks are stale by now, and changing those would show nothing.
    let blocks = original.written().clone();
    let mut addresses: Vec<_> =
        blocks.keys().copied().filter(|it| !(3..=1010).contains(it)).collect();
    addresses.sort_unstable();

    Box::new(move |input| {
        let store = MemoryStore::new(2000);
        store.written().extend(addresses.iter().map(|it| (*it, blocks[it].clone())));
        for _ in 0..input.int_in_range(0..=8)? {
            let target = if input.ratio(1, 4)? {
                input.int_in_range(0..=2)?
            } else {
                *input.choose(&addresses)?
            };
            let mut block = blocks
                [if input.arbitrary()? { &target } else { input.choose(&addresses)? }]
            .clone();
            garble(input, &mut *block)?;
            store.written().insert(target, block);
        }
        let Ok(mut disk) = reopen(&store) else { return Ok(false) };
        for index in (0..BLOCKS).step_by(10) {
            let (mut block, expected) =
                (Block::ZERO, contents(if index % 20 == 0 { index } else { 0 }));
            assert!(disk.read(&mut [(index, &mut block)]).is_err() || block == expected);
        }
        Ok(true)
    })
}
