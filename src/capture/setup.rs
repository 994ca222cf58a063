//! Gets from settings to a claimed archive and a slot to read. Everything that can be refused is
//! refused before anything is made.

use tracing::info;

use super::choices::require_matches;
use super::tracker::{Tracker, live_leaves, require_publication, wanted};
use super::{Settings, publish};
use crate::archive::{Archive, Writer};
use crate::error::{Error, Result};
use crate::manifest::{Capture, Content, Progress, SourceIdentity, State};
use crate::model::{Lsn, Position, Seq, nearest};
use crate::postgres::catalog::Reading;
use crate::postgres::slot::{self, Slot};
use crate::postgres::{Source, Sql, Wire, publication, server};

/// Everything that streaming starts from.
pub(super) struct Ready {
    pub wire: Wire,
    pub slot_name: String,
    pub slot: Slot,
    pub writer: Writer,
    pub tracker: Tracker,
    pub progress: Progress,
}

pub(super) fn connect(source: &Source) -> Result<(Sql, Wire, SourceIdentity)> {
    let sql = Sql::connect(source)?;
    server::require_fit(&sql)?;
    let mut wire = Wire::for_replication(source)?;
    let identity = server::identify(&mut wire)?;
    Ok((sql, wire, identity))
}

pub(super) fn prepare(settings: &Settings) -> Result<Ready> {
    let mut archive = Archive::open_or_empty(settings.store.clone())?;
    let (sql, mut wire, identity) = connect(&settings.source)?;
    require_same_source(&archive, &identity)?;
    let slot_name = capture_for(settings, archive.state())?.slot;
    slot::wait_until_free(&slot_name, || {
        Ok(wire.try_lock_slot(&slot_name)? && slot::find(&sql, &slot_name)?.is_none_or(|slot| !slot.active))
    })?;
    // Whoever had the lock may have committed meanwhile.
    archive.refresh()?;
    require_same_source(&archive, &identity)?;
    let (state, slot) = (archive.state(), slot::find(&sql, &slot_name)?);
    let (mut capture, live) = (capture_for(settings, state)?, live_leaves(&state.tables));
    let reading = Reading::take(&sql, &capture.publication, &wanted(&capture, &live))?;
    require_matches(&sql, &reading, &capture, state.capture.as_ref().filter(|_| state.progress.is_some()))?;

    if let Some(progress) = state.progress {
        let slot = require_same_history(&archive, &mut wire, &identity, slot, &reading)?;
        require_publication(&reading, &capture)?;
        let writer = Writer::claim(archive, identity, capture.clone())?;
        if writer.archive().state().progress != Some(progress) {
            // The predecessor got one more manifest in before the claim, and can get in no other.
            drop((wire, sql));
            return prepare(settings);
        }
        let tracker =
            Tracker::new(sql, capture, writer.archive().state().tables.clone(), progress, reading, true)?;
        return Ok(Ready { wire, slot_name, slot, writer, tracker, progress });
    }

    capture.owns_slot = require_free_or_offered(settings, state, &capture, slot.as_ref(), &reading)?;
    require_publishable(&sql, &reading, &capture, slot.is_some())?;
    // The intent goes into the log first, so that after a crash the slot is known to be ours.
    let mut writer = Writer::claim(archive, identity, capture.clone())?;
    let mut create_slot = || {
        info!(slot = slot_name, "creating the slot, which waits for transactions that are open now");
        wire.create_slot(&slot_name).map(drop)
    };
    match slot {
        Some(_) => {}
        None if capture.owns_publication => {
            publish::create(&sql, &reading, &capture, &writer.archive().state().archive, create_slot)?
        }
        None => create_slot()?,
    }
    let slot =
        slot::find(&sql, &slot_name)?.ok_or_else(|| Error::transient("the new slot has been dropped"))?;
    let reading = Reading::take(&sql, &capture.publication, &wanted(&capture, &live))?;
    let position = Position { epoch: 1, lsn: slot.confirmed };
    // A slot that was there before holds changes of unknown age.
    let began = if capture.owns_slot { reading.before.time } else { Default::default() };
    let progress = Progress {
        position,
        last_seq: Seq(0),
        newest_commit: began,
        complete_through: began,
        verified: position,
    };
    let tracker = Tracker::new(sql, capture, Default::default(), progress, reading, true)?;
    let tables = tracker.tables.values().cloned().collect();
    writer.commit(Content { after: Some(progress), tables, ..Content::default() }, false)?;
    Ok(Ready { wire, slot_name, slot, writer, tracker, progress })
}

/// As [`prepare`], but on a temporary copy of the slot and a trial copy of the archive.
pub(super) fn prepare_trial(settings: &Settings) -> Result<Ready> {
    let mut archive = Archive::open(settings.store.clone())?;
    let (sql, mut wire, identity) = connect(&settings.source)?;
    require_same_source(&archive, &identity)?;
    let capture = capture_for(settings, archive.state())?;
    slot::find(&sql, &capture.slot)?.ok_or_else(|| slot_gone(&capture.slot))?;
    // The copy first: then the archive, read after it, cannot be behind it.
    let slot_name = wire.copy_slot(&capture.slot)?;
    archive.refresh()?;
    let (progress, tables) = (archive.extent()?.1, archive.state().tables.clone());
    let reading = Reading::take(&sql, &capture.publication, &wanted(&capture, &live_leaves(&tables)))?;
    let slot = require_same_history(&archive, &mut wire, &identity, slot::find(&sql, &slot_name)?, &reading)?;
    let writer = Writer::claim(archive.trial()?, identity, capture.clone())?;
    Ok(Ready {
        wire,
        slot_name,
        slot,
        writer,
        tracker: Tracker::new(sql, capture, tables, progress, reading, false)?,
        progress,
    })
}

/// Until the stream has started, nothing depends on the record and a new try may replace it.
fn capture_for(settings: &Settings, state: &State) -> Result<Capture> {
    match &state.capture {
        Some(recorded) if state.progress.is_some() => settings.choices.added_to(recorded),
        Some(recorded) => settings.choices.added_to(recorded).or_else(|_| settings.choices.first()),
        None => settings.choices.first(),
    }
}

pub(super) fn require_same_source(archive: &Archive, found: &SourceIdentity) -> Result<()> {
    let recorded = archive.state().source.as_ref().filter(|_| archive.state().progress.is_some());
    match recorded {
        Some(recorded)
            if (&recorded.system_id, recorded.database_oid) != (&found.system_id, found.database_oid) =>
        {
            Err(Error::settings(format_args!(
                "{} is the archive of database {:?} in cluster {}, and the source is another: {:?} in cluster {}; \
                 correct --source, or choose a new --archive",
                archive.store(),
                recorded.database,
                recorded.system_id,
                found.database,
                found.system_id
            )))
        }
        _ => Ok(()),
    }
}

pub(super) fn hole(cause: impl std::fmt::Display) -> Error {
    Error::needs_person(format_args!(
        "{cause}, so this archive cannot go on without a hole; it stays readable, and `walden run` can start a new one"
    ))
}

fn slot_gone(name: &str) -> Error {
    hole(format_args!("slot {name} has been dropped"))
}

pub(super) fn require_slot_behind(name: &str, slot: &Slot, end: Lsn) -> Result<()> {
    if slot.confirmed <= end {
        return Ok(());
    }
    Err(hole(format_args!(
        "slot {name} is at {}, past the archive's end at {end}: it was advanced or made anew",
        slot.confirmed
    )))
}

fn require_same_history(
    archive: &Archive,
    wire: &mut Wire,
    found: &SourceIdentity,
    slot: Option<Slot>,
    reading: &Reading,
) -> Result<Slot> {
    let (state, end) = (archive.state(), archive.extent()?.1.position.lsn);
    let name = state.capture.as_ref().map_or("", |capture| &capture.slot);
    let timeline = state.source.as_ref().map_or(found.timeline, |source| source.timeline);
    if timeline != found.timeline
        && server::fork_point(wire, found.timeline, timeline)?.is_none_or(|fork| fork < end)
    {
        return Err(hole(format_args!(
            "the source left timeline {timeline} before the archive's end at {end}"
        )));
    }
    if reading.before.inserted < end {
        return Err(hole(format_args!(
            "the source's WAL ends before the archive does at {end}: it was restored from a backup"
        )));
    }
    let slot = slot.ok_or_else(|| slot_gone(name))?;
    if slot.lost {
        return Err(hole(format_args!("slot {name} was invalidated, and WAL that it needed is gone")));
    }
    require_slot_behind(name, &slot, end)?;
    require_suitable(name, &slot)?;
    Ok(slot)
}

fn require_suitable(name: &str, slot: &Slot) -> Result<()> {
    let fault = match slot {
        Slot { suitable: false, .. } => "is not a pgoutput slot of this database",
        Slot { two_phase: true, .. } => "decodes transactions before they commit (two_phase)",
        Slot { lost: true, .. } => "has been invalidated",
        _ => return Ok(()),
    };
    Err(Error::settings(format_args!("slot {name} {fault}; choose another name with --slot")))
}

/// Whether the slot will be walden's own. Taking one that feeds another archive would put a hole in that.
fn require_free_or_offered(
    settings: &Settings,
    state: &State,
    capture: &Capture,
    slot: Option<&Slot>,
    reading: &Reading,
) -> Result<bool> {
    let (name, comment) =
        (&capture.slot, reading.publication.as_ref().map(|it| it.comment.as_deref().unwrap_or_default()));
    match comment {
        Some(comment) if capture.owns_publication && comment != publication::mark(&state.archive) => {
            return Err(Error::settings(match comment.strip_prefix(publication::MARK_PREFIX) {
                Some(other) => format!(
                    "slot and publication {name} belong to another walden archive ({other}); correct --archive, choose \
                     another --slot, or drop both if that archive is given up"
                ),
                None => format!(
                    "there is already a publication {name}; use it with --publication {name}, or choose another --slot"
                ),
            }));
        }
        _ => {}
    }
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

fn require_publishable(sql: &Sql, reading: &Reading, capture: &Capture, has_slot: bool) -> Result<()> {
    let name = &capture.publication;
    let mut faults = Vec::new();
    match &reading.publication {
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
        Some(_) => require_publication(reading, capture)?,
    }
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
    if !has_slot && slot::spare_slots(sql)? < 1 + usize::from(capture.snapshots) {
        faults.push("too few replication slots are free (one to keep, one for snapshots); drop an unused one, or raise max_replication_slots".into());
    }
    const SHOWN: usize = 10;
    if faults.len() > SHOWN {
        let more = faults.split_off(SHOWN).len();
        faults.push(format!("and {more} more"));
    }
    if faults.is_empty() { Ok(()) } else { Err(Error::settings(faults.join("\n"))) }
}
