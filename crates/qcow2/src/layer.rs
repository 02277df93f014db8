//! One qcow2 file of a chain: its tables, checked as they are read, and a cache of them.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockWriteGuard};

use foldhash::HashMap;

use crate::error::{Refusal, Remedy, damage, require};
use crate::header::{Backing, Header};
use crate::medium::{Medium, read_words, write_words};
use crate::table::{DAMAGED, EXCLUSIVE, Entry, OFFSET};

/// Second-level tables are read, cached and written in *pages* of up to this many entries.
const PAGE_ENTRIES: u64 = 512;
/// How much of those tables is checked ahead.
const CHECKED_LEN: u64 = 2 << 20;
pub(crate) const NO_PANIC: &str = "nothing panics under this lock";

pub struct Layer {
    pub(crate) medium: Arc<dyn Medium>,
    pub(crate) header: Header,
    pub(crate) is_writable: bool,
    /// The file's, at the start.
    pub(crate) file_len: u64,
    /// No cluster lies beyond this.
    pub(crate) end: AtomicU64,
    /// Never held during I/O.
    cache: Mutex<Cache>,
    /// The sorted clusters of metadata, if it is writable. Held while a page is read or written.
    metadata: RwLock<Vec<u64>>,
}

#[derive(Default)]
struct Cache {
    l1: Vec<u64>,
    pages: HashMap<u64, Box<[u64]>>,
    /// The oldest goes first.
    order: VecDeque<u64>,
    room: usize,
}

/// Clusters that are alike and lie in a row.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// The first one's.
    pub(crate) entry: Entry,
    /// From the offset that was asked for.
    pub(crate) len: u64,
}

impl Layer {
    /// It changes nothing.
    pub fn open(medium: Arc<dyn Medium>, is_writable: bool) -> Result<Self, Refusal> {
        let header = Header::read(&*medium, is_writable)?;
        let l1 =
            read_words(&*medium, header.l1.start, (header.l1.end - header.l1.start) as usize / 8)?;
        // After the table, in case another daemon is still adding to both.
        let file_len = medium.size()?;
        let end = file_len.next_multiple_of(header.cluster_len());
        let is_sound = |&word: &u64| match Entry::decode(word, header.cluster_bits) {
            Entry::Unallocated => true,
            Entry::Data(table) => table < end && (word & EXCLUSIVE != 0 || !is_writable),
            _ => false,
        };
        let is_sound = header.l1.end.max(header.counts.end) <= end && l1.iter().all(is_sound);
        require(
            is_sound,
            "its first-level table is damaged, or the file is cut short",
            Remedy::Repair,
        )?;
        let cache = Mutex::new(Cache { l1, ..Cache::default() });
        Ok(Self {
            medium,
            header,
            is_writable,
            file_len,
            end: end.into(),
            cache,
            metadata: RwLock::default(),
        })
    }

    pub fn backing(&self) -> Option<&Backing> {
        self.header.backing.as_ref()
    }

    pub fn cluster_len(&self) -> u64 {
        self.header.cluster_len()
    }

    pub(crate) fn set_cache_len(&self, len: usize) {
        // What a page costs beside its entries.
        const OVERHEAD: usize = 64;
        self.cache().room = len / (8 * self.page_entries() as usize + OVERHEAD);
    }

    /// Checks the first tables. The others are checked when they are first needed.
    pub(crate) fn check_ahead(&self) -> Result<(), Refusal> {
        let tables = self.l1().into_iter().map(|word| word & OFFSET).filter(|&table| table > 0);
        let metadata = self.metadata.read().expect(NO_PANIC);
        for table in tables.take((CHECKED_LEN >> self.header.cluster_bits) as usize) {
            let words = read_words(&*self.medium, table, self.cluster_len() as usize / 8)?;
            let is_sound = words.iter().all(|&word| self.is_sound(word, &metadata));
            require(is_sound, "a second-level table is damaged", Remedy::Repair)?;
        }
        Ok(())
    }

    /// A guest must never get to write the metadata.
    fn is_sound(&self, word: u64, metadata: &[u64]) -> bool {
        let end = self.end.load(Relaxed);
        match Entry::decode(word, self.header.cluster_bits) {
            Entry::Zero(_) if !self.header.has_zero_flag => false,
            Entry::Unallocated | Entry::Zero(None) => true,
            Entry::Data(cluster) | Entry::Zero(Some(cluster)) => {
                let is_own = || word & EXCLUSIVE != 0 && metadata.binary_search(&cluster).is_err();
                cluster < end && (!self.is_writable || is_own())
            }
            Entry::Compressed { start, .. } => start < end,
            Entry::Damaged => false,
        }
    }

    #[inline]
    fn page_entries(&self) -> u64 {
        PAGE_ENTRIES.min(self.header.cluster_len() / 8)
    }

    /// The number of the page that maps `offset`, and the entry's position in it.
    #[inline]
    pub(crate) fn page_of(&self, offset: u64) -> (u64, usize) {
        let (cluster, entries) = (offset >> self.header.cluster_bits, self.page_entries());
        (cluster >> entries.trailing_zeros(), (cluster & (entries - 1)) as usize)
    }

    /// `None` if that would take I/O.
    #[inline]
    pub(crate) fn cached_run(&self, bytes: &Range<u64>) -> Option<Run> {
        let cache = self.cache();
        if let Some(page) = cache.pages.get(&self.page_of(bytes.start).0) {
            return Some(self.run_in(page, bytes));
        }
        let span = self.header.table_span();
        let len = (span - bytes.start % span).min(bytes.end - bytes.start);
        let table = cache.l1.get((bytes.start / span) as usize).map_or(0, |word| word & OFFSET);
        (table == 0).then_some(Run { entry: Entry::Unallocated, len })
    }

    pub(crate) fn run(&self, bytes: &Range<u64>) -> io::Result<Run> {
        let load = || {
            let page = self.page(bytes.start, &self.metadata.read().expect(NO_PANIC))?;
            io::Result::Ok(self.run_in(&page, bytes))
        };
        let run = self.cached_run(bytes).map_or_else(load, Ok)?;
        if run.entry == Entry::Damaged { Err(damage()) } else { Ok(run) }
    }

    #[inline]
    fn run_in(&self, page: &[u64], bytes: &Range<u64>) -> Run {
        let (bits, first) = (self.header.cluster_bits, self.page_of(bytes.start).1);
        let (entry, start) = (Entry::decode(page[first], bits), bytes.start >> bits << bits);
        let mut distance = 1 << bits;
        for &word in &page[first + 1..] {
            if start + distance >= bytes.end
                || !entry.is_continued_by(Entry::decode(word, bits), distance)
            {
                break;
            }
            distance += 1 << bits;
        }
        Run { entry, len: bytes.end.min(start + distance) - bytes.start }
    }

    /// Where the page that maps `offset` is in the file. Its table must exist.
    fn place_of_page(&self, offset: u64) -> u64 {
        let span = self.header.table_span();
        let in_table = self.page_of(offset % span).0 * self.page_entries() * 8;
        (self.cache().l1[(offset / span) as usize] & OFFSET) + in_table
    }

    fn page(&self, offset: u64, metadata: &[u64]) -> io::Result<Box<[u64]>> {
        let number = self.page_of(offset).0;
        if let Some(page) = self.cache().pages.get(&number) {
            return Ok(page.clone());
        }
        let words =
            read_words(&*self.medium, self.place_of_page(offset), self.page_entries() as usize)?;
        let check = |word| if self.is_sound(word, metadata) { word } else { DAMAGED };
        let page: Box<[u64]> = words.into_iter().map(check).collect();
        self.cache().keep(number, page.clone());
        Ok(page)
    }

    /// Changes entries of one page, each given with an offset that it maps.
    pub(crate) fn write_entries(&self, changes: &[(u64, u64)]) -> io::Result<()> {
        let (metadata, first) = (self.metadata(), changes[0].0);
        let mut page = self.page(first, &metadata)?;
        if page.contains(&DAMAGED) {
            return Err(damage());
        }
        changes.iter().for_each(|&(offset, word)| page[self.page_of(offset).1] = word);
        // After a failure the cache stays as it was, so no guest uses what may not be in the file.
        write_words(&*self.medium, self.place_of_page(first), &page)?;
        self.cache().keep(self.page_of(first).0, page);
        Ok(())
    }

    pub(crate) fn l1(&self) -> Vec<u64> {
        self.cache().l1.clone()
    }

    pub(crate) fn has_table(&self, index: u64) -> bool {
        self.cache().l1.get(index as usize).is_some_and(|word| word & OFFSET != 0)
    }

    pub(crate) fn change_l1(&self, change: impl FnOnce(&mut Vec<u64>)) {
        change(&mut self.cache().l1);
    }

    /// Returns whether all of those clusters are new to the metadata.
    pub(crate) fn add_metadata(&self, clusters: impl IntoIterator<Item = u64>) -> bool {
        let mut metadata = self.metadata();
        metadata.extend(clusters);
        metadata.sort();
        metadata.windows(2).all(|pair| pair[0] != pair[1])
    }

    pub(crate) fn last_metadata(&self) -> u64 {
        self.metadata().last().copied().unwrap_or(0)
    }

    /// The starts of the clusters that these bytes of the file touch.
    pub(crate) fn clusters(&self, bytes: Range<u64>) -> impl Iterator<Item = u64> + use<> {
        let len = self.cluster_len();
        (bytes.start / len * len..bytes.end).step_by(len as usize)
    }

    fn metadata(&self) -> RwLockWriteGuard<'_, Vec<u64>> {
        self.metadata.write().expect(NO_PANIC)
    }

    #[inline]
    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().expect(NO_PANIC)
    }
}

impl Cache {
    fn keep(&mut self, number: u64, page: Box<[u64]>) {
        if self.pages.insert(number, page).is_none() {
            self.order.push_back(number);
        }
        if self.order.len() > self.room {
            self.order.pop_front().map(|oldest| self.pages.remove(&oldest));
        }
    }
}
