//! A FUSE file system with one image, which fails, stalls and transfers short when it is told to.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, UNIX_EPOCH};

use fuser::*;
use gangway_rig::wait_until;
use tempfile::TempDir;

const FOREVER: Duration = Duration::from_secs(3600);
const IMAGE: INodeNo = INodeNo(2);

type Call = Box<dyn FnOnce(&mut Contents) + Send>;

#[derive(Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    /// What would be left after a power cut.
    durable: Vec<u8>,
    pub syncs: usize,
    /// The next call fails with this.
    pub fault: Option<Errno>,
    /// Each call takes this long, one after the other.
    pub delay: Duration,
    /// No call transfers more.
    pub max_len: Option<usize>,
    stalled: Option<Vec<Call>>,
}

impl Contents {
    pub fn is_durable(&self) -> bool {
        self.durable == self.bytes
    }

    fn grant(&mut self, offset: u64, len: usize) -> Result<Range<usize>, Errno> {
        std::thread::sleep(self.delay);
        let len = self.max_len.map_or(len, |max_len| max_len.min(len));
        let end = self.bytes.len().min(offset as usize + len);
        self.fault.take().map_or(Ok(end.min(offset as usize)..end), Err)
    }
}

pub struct FakeStore {
    contents: Arc<Mutex<Contents>>,
    _session: BackgroundSession,
    directory: TempDir,
}

impl FakeStore {
    pub fn new(bytes: Vec<u8>) -> Self {
        let contents = Contents { durable: bytes.clone(), bytes, ..Contents::default() };
        let (contents, directory) = (Arc::new(Mutex::new(contents)), tempfile::tempdir().unwrap());
        let server = Server(Arc::clone(&contents));
        let _session = spawn_mount(server, directory.path(), &Config::default()).unwrap();
        Self { contents, _session, directory }
    }

    pub fn path(&self) -> PathBuf {
        self.directory.path().join("image")
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// No read, write or sync is answered until the result is dropped.
    pub fn stall(&self) -> Stall<'_> {
        self.contents().stalled = Some(Vec::new());
        Stall(self)
    }
}

pub struct Stall<'a>(&'a FakeStore);

impl Stall<'_> {
    pub fn wait_for_a_call(&self) {
        let has_call = || self.0.contents().stalled.as_ref().is_some_and(|calls| !calls.is_empty());
        wait_until("a call reaches the store", has_call);
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        let mut contents = self.0.contents();
        contents.stalled.take().into_iter().flatten().for_each(|call| call(&mut contents));
    }
}

struct Server(Arc<Mutex<Contents>>);

impl Server {
    fn serve(&self, call: impl FnOnce(&mut Contents) + Send + 'static) {
        let mut contents = self.0.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        match &mut contents.stalled {
            Some(calls) => calls.push(Box::new(call)),
            None => call(&mut contents),
        }
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        FileAttr {
            ino,
            size: self.0.lock().map_or(0, |contents| contents.bytes.len() as u64),
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: if ino == IMAGE { FileType::RegularFile } else { FileType::Directory },
            perm: 0o700,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: 512,
        }
    }
}

impl Filesystem for Server {
    fn lookup(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEntry) {
        reply.entry(&FOREVER, &self.attributes(IMAGE), Generation(0));
    }

    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&FOREVER, &self.attributes(ino));
    }

    /// With no page cache between, the caller sees each answer as we give it.
    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO);
    }

    fn read(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.serve(move |contents| match contents.grant(offset, len as usize) {
            Ok(range) => reply.data(&contents.bytes[range]),
            Err(error) => reply.error(error),
        });
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let bytes = bytes.to_vec();
        self.serve(move |contents| match contents.grant(offset, bytes.len()) {
            Ok(range) => {
                contents.bytes[range.clone()].copy_from_slice(&bytes[..range.len()]);
                reply.written(range.len() as u32);
            }
            Err(error) => reply.error(error),
        });
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        self.serve(|contents| match contents.fault.take() {
            Some(error) => reply.error(error),
            None => {
                contents.syncs += 1;
                contents.durable.clone_from(&contents.bytes);
                reply.ok();
            }
        });
    }
}
