//! Fuzz targets for all that guests and VMMs send, and for images. A finding is a panic, on any thread.

mod block;
mod devices;
mod messages;
mod packets;
mod qcow2;
mod rings;
mod rules;
mod sealed;

use arbitrary::{Result, Unstructured};

/// Takes one input, and returns whether that got through the checks to the work behind them.
pub type Target = Box<dyn FnMut(&mut Unstructured<'_>) -> Result<bool>>;

pub fn target(name: &str) -> Option<Target> {
    Some(match name {
        "rings" => rings::target(),
        "messages" => messages::target(),
        "block" => block::target(),
        "packets" => packets::target(),
        "qcow2" => qcow2::target(),
        "rules" => rules::target(),
        "sealed" => sealed::target(),
        _ => return None,
    })
}

/// Mostly one of `likely`, which random bits would seldom hit.
fn mostly(input: &mut Unstructured<'_>, likely: &[u64]) -> Result<u64> {
    if input.ratio(15, 16)? { input.choose(likely).copied() } else { input.arbitrary() }
}

/// Changes a few bytes of something that is valid.
fn garble(input: &mut Unstructured<'_>, bytes: &mut [u8]) -> Result<()> {
    let most = (*input.choose(&[0, 0, 1, 2, 4, 16])?).min(bytes.len());
    (0..most).try_for_each(|_| {
        bytes[input.choose_index(bytes.len().min(128))?] = input.arbitrary()?;
        Ok(())
    })
}
