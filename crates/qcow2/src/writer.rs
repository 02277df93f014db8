//! Changes the top layer's metadata, in an order that is safe at every step.
//!
//! Threads write their clusters' data side by side. Whichever comes next then commits for all that
//! are waiting, so that they share one sync.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};

use rangemap::RangeSet;

use crate::error::Refusal;
use crate::header::{MAX_TABLE_LEN, write_l1_place};
use crate::layer::{Layer, NO_PANIC};
use crate::medium::write_words;
use crate::refcounts::Refcounts;
use crate::space::{Grant, Space};
use crate::table::{EXCLUSIVE, OFFSET};

/// New entries for second-level tables, with all that goes with them.
#[derive(Default)]
pub(crate) struct Change {
    /// Each with an offset of the disk that it maps.
    pub(crate) entries: Vec<(u64, u64)>,
    /// What the new entries point to, and what the old ones did.
    pub(crate) taken: Vec<Range<u64>>,
    pub(crate) released: Vec<Range<u64>>,
}

type Receipt = Arc<OnceLock<io::Result<()>>>;

pub(crate) struct Writer {
    space: Mutex<Space>,
    /// The bytes of the disk whose entries some thread is about to change.
    busy: Mutex<RangeSet<u64>>,
    less_busy: Condvar,
    line: Mutex<Line>,
    has_committed: Condvar,
    tables: Mutex<Tables>,
}

/// Threads wait here and not for the tables, where the next commit would hold up those that are done.
#[derive(Default)]
struct Line {
    waiting: Vec<(Change, Receipt)>,
    is_committing: bool,
}

struct Tables {
    l1_place: Range<u64>,
    counts: Refcounts,
}

/// While it lasts, no other thread changes these clusters' entries.
pub(crate) struct Exclusion<'a>(&'a Writer, Range<u64>);

impl Drop for Exclusion<'_> {
    fn drop(&mut self) {
        self.0.busy.lock().expect(NO_PANIC).remove(self.1.clone());
        self.0.less_busy.notify_all();
    }
}

/// Checks what only a writer needs.
pub(crate) fn read_counts(layer: &Layer) -> Result<Refcounts, Refusal> {
    Refcounts::read(layer, layer.l1().into_iter().map(|word| word & OFFSET))
}

impl Writer {
    pub(crate) fn new(layer: &Layer) -> Result<Self, Refusal> {
        let counts = read_counts(layer)?;
        layer.end.fetch_min(counts.end_of_use(layer)?, Relaxed);
        layer.check_ahead()?;
        Ok(Self {
            space: Mutex::new(Space::new(layer)?),
            busy: Mutex::default(),
            less_busy: Condvar::new(),
            line: Mutex::default(),
            has_committed: Condvar::new(),
            tables: Mutex::new(Tables { l1_place: layer.header.l1.clone(), counts }),
        })
    }

    pub(crate) fn exclude(&self, clusters: Range<u64>) -> Exclusion<'_> {
        let busy = self.busy.lock().expect(NO_PANIC);
        let busy = self.less_busy.wait_while(busy, |busy| busy.overlaps(&clusters));
        busy.expect(NO_PANIC).insert(clusters.clone());
        Exclusion(self, clusters)
    }

    pub(crate) fn take(&self, layer: &Layer, len: u64) -> io::Result<Grant> {
        self.space().take(layer, len)
    }

    pub(crate) fn give_back(&self, layer: &Layer, taken: Vec<Range<u64>>) {
        taken.into_iter().rev().for_each(|bytes| self.space().give_back(layer, bytes));
    }

    pub(crate) fn commit(&self, layer: &Layer, change: Change) -> io::Result<()> {
        if change.entries.is_empty() {
            return Ok(());
        }
        let (receipt, mut line) = (Receipt::default(), self.line());
        line.waiting.push((change, Arc::clone(&receipt)));
        let has_company = line.is_committing;
        let is_held_up = |line: &mut Line| line.is_committing && receipt.get().is_none();
        let mut line = self.has_committed.wait_while(line, is_held_up).expect(NO_PANIC);
        if receipt.get().is_none() {
            line.is_committing = true;
            drop(line);
            if has_company {
                // Writers that are ready on this CPU can then share the sync.
                std::thread::yield_now();
            }
            self.commit_waiting(layer);
        }
        copy_of(receipt.get().expect("it has been committed"))
    }

    fn commit_waiting(&self, layer: &Layer) {
        let (mut all, mut receipts) = (Change::default(), Vec::new());
        for (change, receipt) in self.line().waiting.drain(..) {
            all.entries.extend(change.entries);
            all.taken.extend(change.taken);
            all.released.extend(change.released);
            receipts.push(receipt);
        }
        let outcome = self.apply(layer, &mut self.tables.lock().expect(NO_PANIC), all);
        receipts.iter().for_each(|receipt| _ = receipt.set(copy_of(&outcome)));
        self.line().is_committing = false;
        self.has_committed.notify_all();
    }

    fn apply(&self, layer: &Layer, tables: &mut Tables, mut change: Change) -> io::Result<()> {
        let (medium, span) = (&*layer.medium, layer.header.table_span());
        change.entries.sort_unstable();
        let new_tables = match self.prepare(layer, &mut tables.counts, &mut change) {
            Ok(new_tables) => new_tables,
            Err(error) => {
                self.give_back(layer, change.taken);
                return Err(error);
            }
        };
        change.entries.retain(|(offset, _)| !new_tables.contains_key(&(offset / span)));
        for (index, table) in new_tables {
            layer.add_metadata([table]);
            write_words(medium, tables.l1_place.start + 8 * index, &[table | EXCLUSIVE])?;
            layer.change_l1(|l1| l1[index as usize] = table | EXCLUSIVE);
        }
        let mut pages =
            change.entries.chunk_by(|a, b| layer.page_of(a.0).0 == layer.page_of(b.0).0);
        pages.try_for_each(|changes| layer.write_entries(changes))?;
        if change.released.is_empty() {
            return Ok(());
        }
        medium.sync()?;
        tables.counts.release(layer, change.released)
    }

    /// Makes all durable that the entries need. Returns the tables that it has made, by index.
    fn prepare(
        &self,
        layer: &Layer,
        counts: &mut Refcounts,
        change: &mut Change,
    ) -> io::Result<BTreeMap<u64, u64>> {
        let (span, cluster_len) = (layer.header.table_span(), layer.cluster_len());
        let mut new_tables = BTreeMap::new();
        for entries in change.entries.chunk_by(|a, b| a.0 / span == b.0 / span) {
            let index = entries[0].0 / span;
            if !layer.has_table(index) {
                let mut words = vec![0; cluster_len as usize / 8];
                entries
                    .iter()
                    .for_each(|&(at, word)| words[(at % span / cluster_len) as usize] = word);
                let table = self.take(layer, cluster_len)?.bytes;
                change.taken.push(table.clone());
                write_words(&*layer.medium, table.start, &words)?;
                new_tables.insert(index, table.start);
            }
        }
        let clusters = change.taken.iter().flat_map(|bytes| layer.clusters(bytes.clone()));
        counts.add(layer, &self.space, clusters.collect())?;
        layer.medium.sync().map(|()| new_tables)
    }

    /// Makes the first-level table cover a disk of `size`.
    pub(crate) fn cover(&self, layer: &Layer, size: u64) -> io::Result<()> {
        let (mut tables, mut l1) = (self.tables.lock().expect(NO_PANIC), layer.l1());
        let (medium, count) = (&*layer.medium, size.div_ceil(layer.header.table_span()));
        if count <= l1.len() as u64 {
            return Ok(());
        }
        if count > MAX_TABLE_LEN / 8 {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let place = self.take(layer, (8 * count).next_multiple_of(layer.cluster_len()))?.bytes;
        l1.resize((place.end - place.start) as usize / 8, 0);
        write_words(medium, place.start, &l1)?;
        layer.add_metadata(layer.clusters(place.clone()));
        tables.counts.add(
            layer,
            &self.space,
            BTreeSet::from_iter(layer.clusters(place.clone())),
        )?;
        medium.sync()?;
        write_l1_place(medium, place.start, count)?;
        layer.change_l1(|l1| l1.resize(count as usize, 0));
        let old = std::mem::replace(&mut tables.l1_place, place);
        medium.sync()?;
        tables.counts.release(layer, [old])
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.line.lock().expect(NO_PANIC)
    }

    fn space(&self) -> MutexGuard<'_, Space> {
        self.space.lock().expect(NO_PANIC)
    }
}

fn copy_of(outcome: &io::Result<()>) -> io::Result<()> {
    let Err(error) = outcome else { return Ok(()) };
    Err(error.raw_os_error().map_or(error.kind().into(), io::Error::from_raw_os_error))
}
