//! Which running devices belong to which tenant, and how long the pollers have worked for each.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use gangway_poll::{Account, TenantId};
use serde_json::{Value, json};

#[derive(Default)]
pub(super) struct Tenants {
    /// By name. A tenant lasts as long as it has a device.
    all: BTreeMap<String, Tenant>,
    /// By the number of the device.
    names: HashMap<usize, String>,
}

struct Tenant {
    id: TenantId,
    /// The highest of its devices', so that more devices buy no more time.
    weight: u32,
    members: HashMap<usize, Member>,
    /// That of the devices that have left.
    past_time: Duration,
}

struct Member {
    account: Arc<Account>,
    weight: u32,
    time_before: Duration,
}

impl Member {
    fn time(&self) -> Duration {
        self.account.poller_time() - self.time_before
    }
}

impl Tenants {
    pub(super) fn assign(
        &mut self,
        device: usize,
        account: &Arc<Account>,
        name: &str,
        weight: u32,
    ) {
        if self.names.get(&device).is_some_and(|old| old != name) {
            self.remove(device);
        }
        self.names.insert(device, name.to_owned());
        let tenant = self.all.entry(name.to_owned()).or_insert_with(|| Tenant {
            id: TenantId::unique(),
            weight,
            members: HashMap::new(),
            past_time: Duration::ZERO,
        });
        let fresh =
            || Member { account: Arc::clone(account), weight, time_before: account.poller_time() };
        let member = tenant.members.entry(device).or_insert_with(fresh);
        let old_weight = std::mem::replace(&mut member.weight, weight);
        account.assign(tenant.id, tenant.weight);
        if weight > tenant.weight || weight < old_weight {
            tenant.reweigh();
        }
    }

    pub(super) fn remove(&mut self, device: usize) {
        let Some(name) = self.names.remove(&device) else { return };
        let Some(tenant) = self.all.get_mut(&name) else { return };
        tenant.past_time += tenant.members.remove(&device).map_or(Duration::ZERO, |it| it.time());
        if tenant.members.is_empty() {
            self.all.remove(&name);
        } else if tenant.members.values().all(|member| member.weight < tenant.weight) {
            tenant.reweigh();
        }
    }

    pub(super) fn report(&self) -> Vec<Value> {
        let describe = |(name, tenant): (&String, &Tenant)| {
            let time =
                tenant.past_time + tenant.members.values().map(Member::time).sum::<Duration>();
            json!({ "name": name, "weight": tenant.weight, "poller_nanos": time.as_nanos() as u64 })
        };
        self.all.iter().map(describe).collect()
    }
}

impl Tenant {
    fn reweigh(&mut self) {
        self.weight = self.members.values().map(|member| member.weight).max().unwrap_or(1);
        self.members.values().for_each(|member| member.account.assign(self.id, self.weight));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_has_the_highest_weight_of_its_devices() {
        let (mut tenants, account) = (Tenants::default(), Arc::default());
        let mut assign = |device, name, weight| {
            tenants.assign(device, &account, name, weight);
            tenants
                .report()
                .iter()
                .map(|it| format!("{}{}", it["name"].as_str().unwrap(), it["weight"]))
                .collect::<String>()
        };
        assert_eq!([assign(0, "a", 2), assign(1, "a", 5), assign(2, "a", 1)], ["a2", "a5", "a5"]);
        assert_eq!(
            [assign(1, "b", 5), assign(0, "a", 1), assign(1, "a", 3)],
            ["a2b5", "a1b5", "a3"]
        );
    }
}
