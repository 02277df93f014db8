//! cloud-hypervisor as the VMM.

mod message_order;
mod nested;
