//! The tree of pointers that leads to each block of the disk, as of the last checkpoint.

use std::ops::Range;

use bytemuck::zeroed_vec;

use crate::Result;
use crate::cipher::{Pointer, Role};
use crate::geometry::{FANOUT, Geometry};
use crate::overlay::Overlay;
use crate::pool::Pool;
use crate::store::Block;

/// The most nodes that are cached of the leaves, and of each level above: 96 MiB and 16 MiB.
const CACHED: [u64; 2] = if cfg!(test) { [2, 1] } else { [24_576, 4096] };

/// A node's number within its level, and its pointer.
type Child = (u64, Pointer);

/// A node has one place, by its number. It is found there only by its exact pointer, so it is never stale.
struct Cache {
    pointers: Vec<Pointer>,
    nodes: Vec<Block>,
}

impl Cache {
    fn place(&self, index: u64) -> usize {
        index as usize % self.nodes.len()
    }

    fn lacks(&self, (index, pointer): &Child) -> bool {
        !pointer.is_null() && self.pointers[self.place(*index)] != *pointer
    }

    fn keep(&mut self, (index, pointer): Child, node: &Block) {
        let place = self.place(index);
        (self.pointers[place], self.nodes[place]) = (pointer, *node);
    }
}

pub struct Map {
    pub root: Pointer,
    /// By level. The leaves are level 0.
    caches: Vec<Cache>,
    incoming: Vec<Block>,
}

fn entry(node: &Block, index: u64) -> Pointer {
    Pointer::read(&node.0[(index % FANOUT) as usize * Pointer::LEN..])
}

fn set_entry(node: &mut Block, index: u64, pointer: &Pointer) {
    pointer.write(&mut node.0[(index % FANOUT) as usize * Pointer::LEN..]);
}

fn children(node: &Block, index: u64) -> impl Iterator<Item = Child> {
    (index * FANOUT..(index + 1) * FANOUT).map(|child| (child, entry(node, child)))
}

/// The blocks of the disk below a node.
fn span(level: u8, index: u64) -> Range<u64> {
    let len = FANOUT.pow(u32::from(level) + 1);
    index * len..(index + 1) * len
}

impl Map {
    pub fn new(geometry: Geometry, root: Pointer) -> Self {
        let cache = |(level, nodes): (usize, u64)| {
            let len = nodes.min(CACHED[level.min(1)]) as usize;
            Cache { pointers: zeroed_vec(len), nodes: zeroed_vec(len) }
        };
        let caches = geometry.levels().enumerate().map(cache).collect();
        Self { root, caches, incoming: zeroed_vec(FANOUT as usize) }
    }

    fn top(&self) -> u8 {
        self.caches.len() as u8 - 1
    }

    /// Reads those nodes that are not cached, many at once.
    fn load(&mut self, pool: &mut Pool, level: u8, nodes: &[Child]) -> Result<()> {
        let cache = &mut self.caches[usize::from(level)];
        let missing: Vec<_> = nodes.iter().filter(|node| cache.lacks(node)).collect();
        for group in missing.chunks(self.incoming.len()) {
            let read = |(&&(index, pointer), block)| (Role::Node { level, index }, pointer, block);
            pool.read(&mut group.iter().zip(&mut self.incoming).map(read).collect::<Vec<_>>())?;
            group.iter().zip(&self.incoming).for_each(|(&&child, node)| cache.keep(child, node));
        }
        Ok(())
    }

    fn node(&mut self, pool: &mut Pool, level: u8, child: Child) -> Result<&Block> {
        if child.1.is_null() {
            return Ok(&Block::ZERO);
        }
        if self.caches[usize::from(level)].lacks(&child) {
            self.load(pool, level, &[child])?;
        }
        let cache = &self.caches[usize::from(level)];
        Ok(&cache.nodes[cache.place(child.0)])
    }

    fn locate(&mut self, pool: &mut Pool, level: u8, index: u64) -> Result<Child> {
        if level == self.top() {
            return Ok((0, self.root));
        }
        let parent = self.locate(pool, level + 1, index / FANOUT)?;
        Ok((index, entry(self.node(pool, level + 1, parent)?, index)))
    }

    /// Loads the leaves of these blocks together, which [`find`](Self::find) would do one by one.
    pub fn prepare(&mut self, pool: &mut Pool, blocks: impl Iterator<Item = u64>) -> Result<()> {
        let mut indices: Vec<_> = blocks.map(|block| block / FANOUT).collect();
        indices.sort_unstable();
        indices.dedup();
        let leaves: Result<Vec<_>> =
            indices.iter().map(|&leaf| self.locate(pool, 0, leaf)).collect();
        self.load(pool, 0, &leaves?)
    }

    pub fn find(&mut self, pool: &mut Pool, block: u64) -> Result<Pointer> {
        let leaf = self.locate(pool, 0, block / FANOUT)?;
        Ok(entry(self.node(pool, 0, leaf)?, block))
    }

    /// Checks each node, and claims it and the data below it.
    pub fn claim_all(&mut self, pool: &mut Pool) -> Result<()> {
        self.claim(pool, self.top(), (0, self.root))
    }

    fn claim(&mut self, pool: &mut Pool, level: u8, (index, pointer): Child) -> Result<()> {
        pool.claim(Role::Node { level, index }, &pointer)?;
        let node = self.node(pool, level, (index, pointer))?;
        let below: Vec<_> = children(node, index).filter(|(_, it)| !it.is_null()).collect();
        let Some(level) = level.checked_sub(1) else {
            return below.iter().try_for_each(|(block, it)| pool.claim(Role::Data(*block), it));
        };
        self.load(pool, level, &below)?;
        below.into_iter().try_for_each(|child| self.claim(pool, level, child))
    }

    /// Writes a new tree with the overlay's changes, and retires what that replaces. After a failure,
    /// the next attempt replaces at least as much, so what was retired stays so.
    pub fn absorb(&mut self, pool: &mut Pool, overlay: &Overlay) -> Result<()> {
        let (top, root) = (self.top(), (0, self.root));
        self.root = pool.transaction(|pool| self.rewrite(pool, overlay, top, root))?;
        Ok(())
    }

    fn rewrite(
        &mut self,
        pool: &mut Pool,
        overlay: &Overlay,
        level: u8,
        old: Child,
    ) -> Result<Pointer> {
        let (index, mut node) = (old.0, Box::new(*self.node(pool, level, old)?));
        match level.checked_sub(1) {
            None => rewrite_leaf(pool, overlay, span(0, index), &mut node),
            Some(level) => {
                let changes = |(index, pointer): &Child| {
                    overlay.writes_in(span(level, *index)).next().is_some()
                        || !pointer.is_null()
                            && overlay.discards_in(span(level, *index)).next().is_some()
                };
                let changed: Vec<_> = children(&node, index).filter(changes).collect();
                self.load(pool, level, &changed)?;
                for child in changed {
                    set_entry(&mut node, child.0, &self.rewrite(pool, overlay, level, child)?);
                }
            }
        }
        pool.retire(&old.1);
        if *node == Block::ZERO {
            return Ok(Pointer::NULL);
        }
        let pointer = pool.stage(Role::Node { level, index }, &node)?;
        self.caches[usize::from(level)].keep((index, pointer), &node);
        Ok(pointer)
    }
}

fn rewrite_leaf(pool: &mut Pool, overlay: &Overlay, span: Range<u64>, leaf: &mut Block) {
    let within = |range: &Range<u64>| range.start.max(span.start)..range.end.min(span.end);
    let discards =
        overlay.discards_in(span.clone()).flat_map(within).map(|it| (it, &Pointer::NULL));
    let writes = overlay.writes_in(span.clone()).map(|(block, pointer)| (*block, pointer));
    for (block, pointer) in discards.chain(writes) {
        pool.retire(&entry(leaf, block));
        set_entry(leaf, block, pointer);
    }
}
