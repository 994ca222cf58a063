//! What has to be true of the source before an archive, or a new epoch of one, can begin.

use super::continuity::require_suitable;
use super::tracker::require_publication;
use super::{Settings, publish};
use crate::error::{Error, Result};
use crate::manifest::{Capture, State};
use crate::model::nearest;
use crate::postgres::catalog::Reading;
use crate::postgres::slot::{self, Slot};
use crate::postgres::{Sql, publication};

pub(super) fn require_not_anothers(state: &State, capture: &Capture, reading: &Reading) -> Result<()> {
    let (name, comment) =
        (&capture.slot, reading.publication.as_ref().map(|it| it.comment.as_deref().unwrap_or_default()));
    match comment {
        Some(comment) if capture.owns_publication && comment != publication::mark(&state.archive) => {
            Err(Error::settings(match comment.strip_prefix(publication::MARK_PREFIX) {
                Some(other) => format!(
                    "slot and publication {name} belong to another walden archive ({other}); correct --archive, choose \
                     another --slot, or run `walden detach` on that archive"
                ),
                None => format!(
                    "there is already a publication {name}; use it with --publication {name}, or choose another --slot"
                ),
            }))
        }
        _ => Ok(()),
    }
}

/// Whether the slot will be walden's own. Taking one that feeds another archive would put a hole in that.
pub(super) fn require_free_or_offered(
    settings: &Settings,
    state: &State,
    capture: &Capture,
    slot: Option<&Slot>,
    reading: &Reading,
) -> Result<bool> {
    require_not_anothers(state, capture, reading)?;
    let name = &capture.slot;
    let Some(slot) = slot else { return Ok(true) };
    require_suitable(name, slot)?;
    let intended = state
        .capture
        .as_ref()
        .is_some_and(|it| it.owns_slot && it.slot == *name && it.publication == capture.publication);
    if intended || (settings.choices.slot.is_some() && !capture.owns_publication) {
        return Ok(intended);
    }
    Err(Error::settings(format_args!(
        "there is already a slot {name}, which something else may depend on; choose another --slot, or take it over \
         with --slot {name} and the --publication that it was read with"
    )))
}

pub(super) fn require_publishable(
    sql: &Sql,
    reading: &Reading,
    capture: &Capture,
    has_slot: bool,
) -> Result<()> {
    const SHOWN: usize = 10;
    let mut faults =
        [publishing_faults(sql, reading, capture, has_slot)?, snapshot_faults(reading, capture)].concat();
    if faults.len() > SHOWN {
        let more = faults.split_off(SHOWN).len();
        faults.push(format!("and {more} more"));
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::settings(faults.join("\n"))) }
}

pub(super) fn publishing_faults(
    sql: &Sql,
    reading: &Reading,
    capture: &Capture,
    has_slot: bool,
) -> Result<Vec<String>> {
    let name = &capture.publication;
    let mut faults = Vec::new();
    match &reading.publication {
        _ if capture.owns_publication && sql.is_standby => faults.push(
            "the source is a standby, where walden cannot make its publication; make one on the primary, and pass --publication".into(),
        ),
        _ if capture.owns_publication => {
            faults = publish::plan(reading, capture, sql.major_version()).refused;
            if reading.publication.is_none() && !publication::may_create(sql)? {
                faults.insert(0, "this role may not create a publication; GRANT CREATE ON DATABASE to it, or pass --publication".into());
            }
        }
        None => {
            let hint = nearest(name, publication::names(sql)?)
                .map(|name| format!("did you mean {name}? "))
                .unwrap_or_default();
            faults
                .push(format!("there is no publication {name}; {hint}Create it, or leave --publication out"));
        }
        Some(_) => faults.extend(require_publication(reading, capture).err().map(|error| error.to_string())),
    }
    if !has_slot && slot::spare_slots(sql)? < 1 + usize::from(capture.snapshots) {
        faults.push("too few replication slots are free (one to keep, one for snapshots); drop an unused one, or raise max_replication_slots".into());
    }
    Ok(faults)
}

pub(super) fn snapshot_faults(reading: &Reading, capture: &Capture) -> Vec<String> {
    let mut faults = Vec::new();
    let copied = reading.leaves().filter(|(leaf, facts)| {
        let published =
            !facts.routes.is_empty() || (capture.owns_publication && leaf.owned && !leaf.in_extension);
        capture.snapshots && published && leaf.unlogged.is_none()
    });
    for (leaf, facts) in copied {
        let needed = |name: &str| !capture.excludes_column(&facts.table_name, name);
        let mut columns =
            leaf.columns.iter().zip(&facts.attributes).filter(|(_, it)| it.sent && needed(&it.name));
        if !leaf.readable || columns.any(|(column, _)| !column.readable) {
            faults.push(format!(
                "this role may not read table {} for its snapshot; GRANT SELECT on it, or pass --no-snapshot",
                leaf.name
            ));
        } else if leaf.row_security {
            faults.push(format!("row security hides rows of {} from its snapshot; give this role BYPASSRLS, or pass --no-snapshot", leaf.name));
        }
    }
    faults
}
