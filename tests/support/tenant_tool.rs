//! Brings `gangway-guest` into a guest, on a disk.

use std::fs;
use std::path::Path;

use gangway_rig::Guest;

use super::BINARY;

/// For the guest's first disk.
pub const TOOL_DISK: &str = "--blk socket=tool.sock,path=tool.img,lock=off";

pub fn pack_tool(directory: &Path) {
    let tool = Path::new(BINARY).with_file_name("gangway-guest");
    let mut tool = fs::read(tool).expect("`cargo test --workspace` builds gangway-guest");
    tool.resize(tool.len().next_multiple_of(512), 0);
    fs::write(directory.join("tool.img"), tool).unwrap();
}

pub fn unpack_tool(guest: &mut Guest) {
    guest.run(
        "dd if=/dev/vda of=/bin/gangway-guest bs=1M iflag=direct; chmod +x /bin/gangway-guest",
    );
}
