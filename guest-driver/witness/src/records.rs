//! Each disk's owner and head, in a database that is durable before it answers.

use std::path::Path;

use gangway_sealed::SealedHead;
use redb::{Database, ReadableTable, TableDefinition};
use ring::digest::{SHA256, digest};

use crate::address::{Pin, Token};
use crate::messages::{Answer, Head, Owner, Reason, Request};
use crate::random::random;

/// The name ends in the format's version.
const DISKS: TableDefinition<'_, Pin, Record> = TableDefinition::new("disks 1");

type Record = (Owner, SealedHead);

pub struct Records {
    database: Database,
    token: Token,
}

impl Records {
    pub fn open(path: &Path, token: Token) -> anyhow::Result<Self> {
        Ok(Self { database: Database::create(path)?, token })
    }

    pub fn serve(&self, client: Pin, request: &Request) -> anyhow::Result<Answer> {
        let transaction = self.database.begin_write()?;
        let old = transaction.open_table(DISKS)?.get(client)?.map(|it| it.value());
        let new = match self.decide(old, request) {
            Ok(new) => new,
            Err(reason) => return Ok(Answer::Refused(reason)),
        };
        if old != Some(new) {
            transaction.open_table(DISKS)?.insert(client, new)?;
            transaction.commit()?;
        }
        Ok(Answer::Head(Head(new.1)))
    }

    fn decide(&self, record: Option<Record>, request: &Request) -> Result<Record, Reason> {
        // The time that it takes to compare digests says nothing of the token.
        let is_ours = |token: &Token| {
            digest(&SHA256, token).as_ref() == digest(&SHA256, &self.token).as_ref()
        };
        match (request, record) {
            (Request::Create { token, .. }, _) if !is_ours(token) => Err(Reason::Uninvited),
            (Request::Create { head, .. }, None) => Ok((random(), head.0)),
            (_, None) => Err(Reason::Unknown),
            (Request::Read, Some(record)) => Ok(record),
            (Request::Claim { owner }, Some((_, head))) => Ok((*owner, head)),
            (Request::Advance { owner, old, new }, Some((known, head)))
                if *owner == known && [old.0, new.0].contains(&head) =>
            {
                Ok((known, new.0))
            }
            (Request::Create { .. } | Request::Advance { .. }, Some(_)) => Err(Reason::Replaced),
        }
    }
}
