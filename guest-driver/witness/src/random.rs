//! Keys, tokens and owners.

pub(crate) fn random<const LEN: usize>() -> [u8; LEN] {
    ring::rand::generate(&ring::rand::SystemRandom::new()).expect("Linux has getrandom").expose()
}
