//! Works out which of a table's columns a Relation message describes.
//!
//! The message has names and types but no column numbers, and the catalog may be hours ahead of
//! it. What is known is the catalog at some time before the message and at some time after.
//! Columns keep their order, and one whose catalog row has not changed had the same name
//! throughout; any other may have had any name.

use crate::manifest::{Attribute, Facts};
use crate::model::PgType;

/// A column as the message has it.
pub(super) struct Seen<'a> {
    pub name: &'a str,
    pub pg_type: PgType,
    /// `typlen`, which is all that a dropped column keeps of its type.
    pub length: Option<i16>,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Always,
    /// Added in between: absent only if all after it are.
    OnceAdded,
    Maybe,
}

struct Candidate<'a> {
    before: Option<&'a Attribute>,
    after: &'a Attribute,
    presence: Presence,
}

impl Candidate<'_> {
    fn could_be(&self, seen: &Seen) -> bool {
        match self.before {
            Some(before) if before.xmin == self.after.xmin => {
                before.name == seen.name && before.pg_type == seen.pg_type
            }
            before => seen
                .length
                .is_none_or(|length| before.into_iter().chain([self.after]).any(|it| it.length == length)),
        }
    }
}

/// The number of each column, if only one assignment is possible.
pub(super) fn align(message: &[Seen], before: &Facts, after: &Facts) -> Option<Vec<i16>> {
    let candidates: Vec<_> = (after.attributes.iter())
        .filter_map(|after| {
            let before = before.attribute(after.number);
            let presence = match (before.map(|before| before.sent), after.sent) {
                (Some(true), true) => Presence::Always,
                (None, true) => Presence::OnceAdded,
                (Some(false), false) => return None,
                (None, false) if !after.dropped => return None,
                _ => Presence::Maybe,
            };
            Some(Candidate { before, after, presence })
        })
        .collect();

    // ways[c][m]: how many ways, up to 2, candidates c.. can give message columns m..
    let mut ways = vec![vec![0u8; message.len() + 1]; candidates.len() + 1];
    ways[candidates.len()][message.len()] = 1;
    let taking = |ways: &[Vec<u8>], c: usize, m: usize| {
        if message.get(m).is_some_and(|seen| candidates[c].could_be(seen)) { ways[c + 1][m + 1] } else { 0 }
    };
    for (c, candidate) in candidates.iter().enumerate().rev() {
        for m in 0..=message.len() {
            let may_skip = candidate.presence == Presence::Maybe
                || (candidate.presence == Presence::OnceAdded && m == message.len());
            ways[c][m] = (taking(&ways, c, m) + if may_skip { ways[c + 1][m] } else { 0 }).min(2);
        }
    }
    (ways[0][0] == 1).then(|| {
        let mut numbers = Vec::new();
        for (c, candidate) in candidates.iter().enumerate() {
            if taking(&ways, c, numbers.len()) == 1 {
                numbers.push(candidate.after.number);
            }
        }
        numbers
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::TableName;

    const INT: PgType = PgType { oid: 23, modifier: -1 };

    /// `-` is a dropped column, and `'` marks one that was altered.
    fn facts(columns: &str) -> Facts {
        let attribute = |(name, number): (&str, i16)| Attribute {
            number,
            table_number: number,
            name: name.trim_end_matches('\'').into(),
            pg_type: INT,
            length: 4,
            xmin: name.ends_with(['\'', '-']).into(),
            dropped: name == "-",
            sent: name != "-",
            type_version: String::new(),
            type_altered: false,
            missing_value: None,
        };
        Facts {
            table_name: TableName::new("public", "t"),
            filenode: 1,
            attachment: String::new(),
            publication: String::new(),
            routes: Vec::new(),
            listing: None,
            filtered: false,
            full_identity: false,
            key: Vec::new(),
            key_oid: 0,
            table_key: Vec::new(),
            attributes: columns.split(' ').zip(1..).map(attribute).collect(),
            unreplayable: None,
        }
    }

    fn aligned(before: &str, message: &str, after: &str) -> Option<Vec<i16>> {
        let seen: Vec<_> =
            message.split(' ').map(|name| Seen { name, pg_type: INT, length: Some(4) }).collect();
        align(&seen, &facts(before), &facts(after))
    }

    #[test]
    fn order_decides_where_names_mislead() {
        assert_eq!(aligned("id a b", "id b a", "id b' a'"), Some(vec![1, 2, 3]));
        assert_eq!(aligned("id a b", "id a", "id - a'"), Some(vec![1, 3]));
        assert_eq!(aligned("id a b", "id b c", "id - b c"), Some(vec![1, 3, 4]));
        assert_eq!(aligned("id a b", "id a b", "id - b c"), Some(vec![1, 2, 3]));
        assert_eq!(aligned("id", "id x", "id a b"), Some(vec![1, 2]));
    }

    #[test]
    fn a_replaced_last_column_cannot_be_told() {
        assert_eq!(aligned("id a", "id a", "id - a"), None);
        assert_eq!(aligned("id a", "id b", "id - b"), None);
        assert_eq!(aligned("id a", "id", "id - b"), Some(vec![1]));
    }
}
