//! A guest sends anything as a rule frame. It gets one answer at most, and never passes its limits.

use std::time::Duration;

use gangway_reassembly::Rules;
use gangway_reassembly::rule_frame::{Answer, Change, Request, Status};
use gangway_rig::nic::OFFLOADS;

use crate::{Target, devices, garble, mostly};

pub(crate) fn target() -> Target {
    let mut nic = devices::nic(devices::port(None, &devices::switches()), OFFLOADS);
    let limits = Rules { hold: devices::MAX_HOLD, ..Rules::default() };
    let mut in_force = Rules::default();
    Box::new(move |input| {
        let [has_segments, has_hold] = input.arbitrary()?;
        let change = Change {
            enabled: input.arbitrary()?,
            max_segments: Some(mostly(input, &[0, 1, 2, 64, 65])? as u16).filter(|_| has_segments),
            hold: Some(mostly(input, &[0, 50, 500, 501])? as u32)
                .filter(|_| has_hold)
                .map(|micros| Duration::from_micros(micros.into())),
        };
        let mut frame = Request::encode([2, 0, 0, 0, 0, 1], input.arbitrary()?, change).to_vec();
        garble(input, &mut frame)?;
        frame.resize(mostly(input, &[60, 60, 34, 33])? as usize % 200, 0);
        nic.send(&frame);

        let Some(answer) = nic.try_receive() else { return Ok(false) };
        let (request, answer) = (Request::parse(&frame).unwrap(), Answer::parse(&answer).unwrap());
        if answer.status == Status::Done {
            in_force = request.change.unwrap().apply(in_force);
        }
        assert_eq!((answer.id, answer.rules, answer.limits), (request.id, in_force, limits));
        assert!(in_force.is_within(limits) && nic.try_receive().is_none());
        Ok(answer.status == Status::Done)
    })
}
