//! Moves a disk's image, so that a kill at any moment leaves one image that is whole and current.
//!
//! The state file first gets the key `moving-to`. The move commits when the old image gets its
//! forwarding note, and the keys then change to the new path. A daemon that starts in between finds out
//! from the note which it is.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use gangway_blk_backend::{DiskId, Image, Purpose, Relocation, hand_over_on_request};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::copies::{HasLeft, supervise};
use super::life::Life;
use super::{Host, PATIENCE, Plan, STRAGGLER_PATIENCE};
use crate::config::{Device, Keys, Values, Whereabouts, after_move, follow_move};
use crate::inspect::survey;
use crate::sandbox;
use crate::threads::off_thread;

impl Host {
    pub async fn move_image(
        &self,
        name: String,
        path: PathBuf,
        may_overwrite: bool,
        has_left: HasLeft<'_>,
    ) -> anyhow::Result<Value> {
        let text =
            path.to_str().filter(|text| !text.contains(char::is_control) && path.is_absolute());
        let text = Values::one(text.context("the path must be absolute, and plain text")?);
        let subject = self.begin(Purpose::Move, [(&name, path.clone())].into_iter())?.remove(0);
        let (disk, operations) = (Arc::clone(&subject.disk), [Arc::clone(&subject.operation)]);
        let life = {
            let roster = self.roster()?;
            Arc::clone(&roster.entries[roster.position(&name)?].life)
        };
        let device = life.device();
        let (old, options) = device.image().with_context(|| format!("{name} has no image"))?;
        ensure!(
            options.lock || options.read_only,
            "{name} has lock=off, so others may be writing its image"
        );

        let attempt = async {
            let prepare = move || Relocation::prepare(subject, may_overwrite);
            let relocation = supervise(&operations, has_left, prepare).await?;
            self.rekey(&life, None, |mut keys| {
                keys.insert("moving-to".into(), text.clone());
                keys
            });
            let saved = self.saver.outcome(PATIENCE).await;
            let (world, old, new) = (Arc::clone(&self.world), old.to_owned(), path.clone());
            // Others may share an image that is only read, and it cannot go stale.
            let is_shared = options.read_only;
            let run = move || {
                saved.map_err(|error| std::io::Error::other(format!("{error:#}")))?;
                let forwarding = &world.workshop.forwarding;
                let commit = || match is_shared {
                    true => Ok(()),
                    false => forwarding.write(&old, &new).inspect_err(|_| forwarding.erase(&old)),
                };
                forwarding.erase(&new);
                relocation.run(&world.workshop.pollers, commit)
            };
            supervise(&operations, has_left, run).await
        };
        let id = attempt.await.inspect_err(|_| self.rekey(&life, None, without_move));
        let id = id.with_context(|| format!("{name} stays where it is"))?;

        let finish = move |mut keys: Keys| {
            // A reload may have dropped it.
            keys.insert("moving-to".into(), text.clone());
            after_move(keys, id)
        };
        let moved = device.with_keys(finish(device.keys.clone()));
        let look = move || {
            // Without that thread, only a migration of a paused guest is refused.
            let _ = hand_over_on_request(&disk, || _ = sandbox::drop_capabilities());
            Whereabouts::look_up(&moved)
        };
        self.rekey(&life, Some(Whereabouts::default()), finish);
        let whereabouts = off_thread(look).await;
        life.relocate(Device::clone(&life.device()), whereabouts);
        info!("{name}: moved from {old:?} to {path:?}");
        let answer =
            json!({ "name": name, "path": path, "old_path": old, "origin": device.origin });
        self.saver
            .outcome(PATIENCE)
            .await
            .with_context(|| format!("{name} is moved"))
            .map(|()| answer)
    }

    /// Changes the keys of a device that is still there, and has them saved.
    fn rekey(
        &self,
        life: &Arc<Life>,
        whereabouts: Option<Whereabouts>,
        change: impl FnOnce(Keys) -> Keys,
    ) {
        let mut roster = self.any_roster();
        let Some(entry) = roster.entries.iter_mut().find(|it| Arc::ptr_eq(&it.life, life)) else {
            return;
        };
        let device = life.device().with_keys(change(life.device().keys.clone()));
        entry.declared = follow_move(std::mem::take(&mut entry.declared), &device.keys);
        life.relocate(device, whereabouts.unwrap_or(life.whereabouts()));
        self.save(&roster);
    }

    /// Finds out how the moves have ended that the last daemon had begun. Returns whether there were any.
    pub(super) async fn settle_moves(&self, plan: &mut Plan) -> bool {
        let mut moving: Vec<_> =
            plan.devices.iter_mut().filter(|(it, _)| it.keys.contains_key("moving-to")).collect();
        let forwarding = self.world.workshop.forwarding.clone();
        let look = move |device: &Device| {
            let (old, options) = device.image()?;
            let (new, _) = forwarding.read(old)?;
            let id = || Some(Image::inspect(old, options).ok()?.id());
            let resumed = device.keys.get("resumes").and_then(|id| id.0[0].parse::<DiskId>().ok());
            (new == Path::new(&device.keys["moving-to"].0[0])).then(|| id().or(resumed))?
        };
        let outcomes =
            survey(moving.iter().map(|(device, _)| device), STRAGGLER_PATIENCE, look).await;
        for ((device, declared), outcome) in moving.iter_mut().zip(outcomes) {
            let (keys, target) = (device.keys.clone(), &device.keys["moving-to"].0[0]);
            *device = device.with_keys(match outcome {
                Some(Some(id)) => after_move(keys, id),
                Some(None) => {
                    warn!(
                        "{}: its move was cut short; delete what there is of {target}",
                        device.name()
                    );
                    without_move(keys)
                }
                // If the move has committed, the disk fails and names the new path.
                None => keys,
            });
            *declared = follow_move(std::mem::take(declared), &device.keys);
        }
        !moving.is_empty()
    }
}

fn without_move(mut keys: Keys) -> Keys {
    keys.remove("moving-to");
    keys
}
