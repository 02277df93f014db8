//! How a disk's keys record that its image has moved, so that a file or a flag which still names the
//! old path follows it.

use gangway_blk_backend::DiskId;

use super::blk::MAX_PATHS;
use super::keys::{Keys, Values};

/// The keys of a disk whose move to `moving-to` has committed, and whose guest knows it as `id`.
pub fn after_move(mut keys: Keys, id: DiskId) -> Keys {
    let (Some(new), Some(Values(old))) = (keys.remove("moving-to"), keys.remove("path")) else {
        return keys;
    };
    let Values(mut past) = keys.remove("moved-from").unwrap_or(Values(Vec::new()));
    past.retain(|path| !old.contains(path) && !new.0.contains(path));
    // The first is the one that a file is likeliest to name.
    past.truncate(MAX_PATHS - 1);
    past.extend(old);
    let changes = [("path", new), ("moved-from", Values(past)), ("resumes", Values::one(id))];
    keys.extend(changes.map(|(key, values)| (key.to_owned(), values)));
    keys
}

/// Points `keys` at the image of `moved`, if they name that or one of its earlier paths.
pub fn follow_move(mut keys: Keys, moved: &Keys) -> Keys {
    let Some((past, new)) = moved.get("moved-from").zip(moved.get("path")) else { return keys };
    if keys
        .get("path")
        .is_some_and(|path| path == new || past.0.iter().any(|it| path.0.contains(it)))
    {
        let taken = ["path", "moved-from", "resumes"]
            .into_iter()
            .filter_map(|key| moved.get_key_value(key));
        keys.extend(taken.map(|(key, values)| (key.clone(), values.clone())));
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::super::keys::{parse_keys, spell_keys};
    use super::*;

    #[test]
    fn each_earlier_path_follows_and_no_other_does() {
        let mut keys = parse_keys("path=a").unwrap();
        for to in ["b", "a", "c"] {
            keys.insert("moving-to".into(), Values::one(to));
            keys = after_move(keys, "0000000000000007".parse().unwrap());
        }
        let follow = |spec| spell_keys(&follow_move(parse_keys(spec).unwrap(), &keys));
        for spec in ["iops=1,path=a", "iops=1,path=b", "iops=1,path=c"] {
            assert_eq!(
                follow(spec),
                "iops=1,moved-from=b,moved-from=a,path=c,resumes=0000000000000007"
            );
        }
        assert_eq!(follow("path=d"), "path=d");
    }
}
