//! The keys that give any device its share of a poller.

use super::fields::Fields;
use super::values::number_in;

const MAX_WEIGHT: u32 = 1000;

#[derive(Clone)]
pub struct Share {
    /// With none, the device is a tenant of its own, under its name.
    pub(super) tenant: Option<String>,
    pub weight: u32,
}

impl Share {
    pub(super) fn take(fields: &mut Fields) -> Result<Self, String> {
        Ok(Self {
            tenant: fields.take("tenant")?,
            weight: fields.take_with("weight", number_in(1..=MAX_WEIGHT))?.unwrap_or(1),
        })
    }
}
