//! Several writers run the real claim, commit, checkpoint and sweep code over one store, in a
//! seeded order, with faults before and after every call to it.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex};

use async_trait::async_trait;
use fastrand::Rng;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::*;
use walden::archive::{Archive, Store, Writer};
use walden::manifest::*;
use walden::model::{Lsn, Position, Seq, Time};
use walden::runtime::{block_on, share_out};

const WRITERS: usize = 3;

/// Ways to get the protocol wrong, which the simulation has to notice.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// walden's own probe has to catch this one.
    StoreIgnoresTheCondition,
    LogIgnoresTheCondition,
    AcknowledgesBeforeCommitting,
    SweepsBeforeClaiming,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Error,
    /// The answer is lost, and the write is applied now or at some later time.
    TimeoutApplied,
    TimeoutAppliedLater,
    /// A retry meets its own first attempt.
    ExistsApplied,
    /// S3's 409.
    ExistsNotApplied,
    CrashBefore,
    CrashAfter,
}

struct World {
    objects: Arc<InMemory>,
    flaw: Flaw,
    schedule: Mutex<Schedule>,
    turn_changed: Condvar,
}

struct Schedule {
    random: Rng,
    running: usize,
    step: u64,
    /// For each writer, the step until which it is paused. None once it has ended.
    paused_until: [Option<u64>; WRITERS],
    late_writes: Vec<(Path, PutPayload, PutOptions)>,
    slot: Lsn,
    broken: Vec<String>,
}

impl World {
    /// Lets any writer run, and returns when it is this one's turn again.
    fn yield_turn(&self, writer: usize) {
        let mut schedule = self.schedule.lock().unwrap();
        schedule.step += 1;
        if schedule.random.u32(..40) == 0 {
            let until = schedule.step + schedule.random.u64(..300);
            schedule.paused_until[writer] = schedule.paused_until[writer].map(|_| until);
        }
        if schedule.random.u32(..20) == 0
            && let Some((path, payload, options)) = schedule.late_writes.pop()
        {
            let _ = self.objects.put_opts(&path, payload, options).now_or_never();
        }
        // Mostly the same one goes on, or nobody would ever get from a claim to a commit.
        let (step, switch) = (schedule.step, schedule.random.u32(..12) == 0);
        if switch || schedule.paused_until[writer].is_none_or(|until| until > step) {
            let first = schedule.random.usize(..WRITERS);
            let alive = (0..WRITERS)
                .map(|offset| (first + offset) % WRITERS)
                .filter_map(|next| Some((next, schedule.paused_until[next]?)));
            schedule.running =
                alive.min_by_key(|(_, until)| step.max(*until)).map_or(writer, |(next, _)| next);
            self.turn_changed.notify_all();
        }
        drop(schedule);
        self.await_turn(writer);
    }

    fn await_turn(&self, writer: usize) {
        let waiting =
            |schedule: &mut Schedule| schedule.running != writer && schedule.paused_until[writer].is_some();
        drop(self.turn_changed.wait_while(self.schedule.lock().unwrap(), waiting));
    }

    fn random(&self, below: u32) -> u32 {
        self.schedule.lock().unwrap().random.u32(..below)
    }

    fn archive(&self) -> walden::error::Result<Archive> {
        Archive::open_or_empty(Store::over(self.objects.clone()))
    }

    fn acknowledge(&self, lsn: Lsn) {
        let end = self
            .archive()
            .ok()
            .and_then(|archive| archive.state().progress)
            .map(|progress| progress.position.lsn);
        let mut schedule = self.schedule.lock().unwrap();
        schedule.slot = schedule.slot.max(lsn);
        if end < Some(lsn) {
            schedule.broken.push(format!("the slot is at {lsn}, past the archive at {end:?}"));
        }
    }

    fn change_files(&self) -> Vec<String> {
        let listed = self.objects.list(Some(&"changes".into())).map_ok(|object| object.location.to_string());
        block_on(listed.try_collect()).unwrap()
    }
}

/// One process's view of the store. After its crash nothing that it does has any effect.
#[derive(Clone)]
struct Faulty {
    world: Arc<World>,
    writer: usize,
    crashed: Arc<AtomicBool>,
}

impl Faulty {
    fn call<T>(&self, apply: impl FnOnce(Fault) -> Result<T>) -> Result<T> {
        use Fault::*;
        let lost = || object_store::Error::Generic { store: "simulated", source: "no answer".into() };
        self.world.yield_turn(self.writer);
        let faults = [
            Error,
            TimeoutApplied,
            TimeoutAppliedLater,
            ExistsApplied,
            ExistsNotApplied,
            CrashBefore,
            CrashAfter,
        ];
        let fault = faults.get(self.world.random(250) as usize).copied().unwrap_or(None);
        if self.crashed.fetch_or(matches!(fault, CrashBefore | CrashAfter), Relaxed)
            || matches!(fault, Error | CrashBefore)
        {
            return Err(lost());
        }
        let result = apply(fault);
        self.world.yield_turn(self.writer);
        if matches!(fault, TimeoutApplied | TimeoutAppliedLater | CrashAfter) { Err(lost()) } else { result }
    }
}

#[async_trait]
impl ObjectStore for Faulty {
    async fn put_opts(&self, path: &Path, payload: PutPayload, mut options: PutOptions) -> Result<PutResult> {
        if self.world.flaw == Flaw::StoreIgnoresTheCondition
            || (self.world.flaw == Flaw::LogIgnoresTheCondition && path.as_ref().starts_with(paths::LOG))
        {
            options.mode = PutMode::Overwrite;
        }
        let conditional = options.mode == PutMode::Create;
        let exists = || Error::AlreadyExists { path: path.to_string(), source: "conflict".into() };
        self.call(|fault| match fault {
            Fault::TimeoutAppliedLater => {
                self.world.schedule.lock().unwrap().late_writes.push((path.clone(), payload, options));
                Err(exists())
            }
            Fault::ExistsNotApplied if conditional => Err(exists()),
            _ => {
                let put = self.world.objects.put_opts(path, payload, options).now_or_never().unwrap();
                if fault == Fault::ExistsApplied && conditional { Err(exists()) } else { put }
            }
        })
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.call(|_| self.world.objects.get_opts(path, options).now_or_never().unwrap())
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let this = self.clone();
        paths
            .map(move |path| {
                path.and_then(|path| {
                    this.call(|_| this.world.objects.delete(&path).now_or_never().unwrap()).map(|()| path)
                })
            })
            .boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.call(|_| Ok(self.world.objects.list(prefix)))
            .unwrap_or_else(|error| futures::stream::iter([Err(error)]).boxed())
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call(|_| self.world.objects.list_with_delimiter(prefix).now_or_never().unwrap())
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("walden uploads each file in one request")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("walden copies nothing")
    }
}

impl fmt::Debug for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl fmt::Display for Faulty {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "writer {}", self.writer)
    }
}

/// In the simulated source, change N is a transaction that ends at LSN N.
fn progress(changes: i64) -> Progress {
    let (position, time) = (Position { epoch: 1, lsn: Lsn(changes as u64) }, Time::default());
    Progress {
        position,
        last_seq: Seq(changes),
        newest_commit: time,
        complete_through: time,
        verified: position,
    }
}

fn claim(archive: Archive) -> walden::error::Result<Writer> {
    let capture = r#"{"slot": "s", "owns_slot": true, "publication": "p", "owns_publication": true, "tables": [], "exclude": [],
                      "exclude_columns": [], "column_types": [], "keyless": "refuse", "snapshots": false}"#;
    Writer::claim(archive, None, serde_json::from_str(capture).unwrap())
}

/// One process's life, as `run` lives it.
fn session(world: &World, store: Store) -> walden::error::Result<()> {
    let archive = Archive::open_or_empty(store.clone())?;
    if world.flaw == Flaw::SweepsBeforeClaiming {
        let committed = archive.state().progress.map_or(Seq(0), |progress| progress.last_seq);
        let uncommitted = world
            .change_files()
            .into_iter()
            .filter(|path| paths::parse_change_file(path).unwrap().0 > committed);
        uncommitted.into_iter().try_for_each(|path| block_on(store.delete(&path)))?;
    }
    let mut writer = claim(archive)?;
    if writer.archive().state().progress.is_none() {
        writer.commit(
            Content {
                after: Some(progress(0)),
                tables: vec![Table::messages(progress(0).position)],
                ..Content::default()
            },
            false,
        )?;
    }
    for commits_left in (0..world.random(12)).rev() {
        let (mut content, mut last) = (Content::default(), writer.archive().extent()?.1.last_seq.0);
        for _ in 0..world.random(3) {
            let first = last + 1;
            last += 1 + i64::from(world.random(3));
            let (path, rows) = (
                paths::change_file("t", Time::default(), Seq(first), writer.job()),
                format!("{first}..={last}"),
            );
            let mut file = DataFile::empty(path, (TableId::MESSAGES, LeafId(0)), 0, progress(first).position);
            (file.last, file.rows, file.size, file.checksum) = (
                progress(last).position,
                (last - first + 1) as u64,
                rows.len() as u64,
                checksum(rows.as_bytes()),
            );
            file.changes = Some(ChangeRange {
                last_seq: Seq(last),
                ..ChangeRange::starting(Seq(first), Time::default(), Vec::new())
            });
            block_on(store.put(&file.path, rows.into()))?;
            content.added.push(file);
        }
        content.after = Some(progress(last));
        if world.flaw == Flaw::AcknowledgesBeforeCommitting {
            world.acknowledge(progress(last).position.lsn);
        }
        world.acknowledge(writer.commit(content, commits_left == 0)?.lsn());
        writer.checkpoint_if_due();
        if world.random(8) == 0 {
            writer.archive().sweep()?;
        }
    }
    Ok(())
}

/// The promises that the schedule broke, and how many manifests it came to.
fn simulate(seed: u64, flaw: Flaw) -> (Vec<String>, u64) {
    let (random, paused_until) = (Rng::with_seed(seed), [Some(0); WRITERS]);
    let schedule = Schedule {
        random,
        running: 0,
        step: 0,
        paused_until,
        late_writes: Vec::new(),
        slot: Lsn(0),
        broken: Vec::new(),
    };
    let world = Arc::new(World {
        objects: Arc::default(),
        flaw,
        schedule: Mutex::new(schedule),
        turn_changed: Condvar::new(),
    });
    std::thread::scope(|scope| {
        for writer in 0..WRITERS {
            let world = &world;
            scope.spawn(move || {
                world.await_turn(writer);
                for _ in 0..4 {
                    let store = Store::over(Arc::new(Faulty {
                        world: world.clone(),
                        writer,
                        crashed: Arc::default(),
                    }));
                    if let Err(error) = session(world, store)
                        && error.exit_code() != 1
                    {
                        world.schedule.lock().unwrap().broken.push(error.to_string());
                    }
                }
                world.schedule.lock().unwrap().paused_until[writer] = None;
                world.yield_turn(writer);
            });
        }
    });
    let (late_writes, slot, mut broken) = {
        let mut schedule = world.schedule.lock().unwrap();
        (std::mem::take(&mut schedule.late_writes), schedule.slot, std::mem::take(&mut schedule.broken))
    };
    late_writes
        .into_iter()
        .for_each(|(path, payload, options)| drop(block_on(world.objects.put_opts(&path, payload, options))));

    let mut judge = || {
        let archive = claim(world.archive()?)?.into_archive();
        let (files, end) = (
            archive.files(&[TableId::MESSAGES], Position::ORIGIN..=Position::END)?,
            archive.state().progress.unwrap_or(progress(0)),
        );
        let mut changes = Vec::new();
        for file in &files {
            let rows = String::from_utf8(archive.fetch(file)?.read(0, usize::MAX)?.into()).unwrap();
            let (first, last) = rows.split_once("..=").unwrap();
            changes.extend(first.parse::<i64>().unwrap()..=last.parse().unwrap());
        }
        let mut refolded = State::empty(String::new());
        archive
            .manifests(1..=archive.state().number)
            .try_for_each(|manifest| refolded.check(manifest?).map(|checked| refolded.apply(checked)))?;
        let promises = [
            (changes == Vec::from_iter(1..=end.last_seq.0), "each change is there once, in order"),
            (slot <= end.position.lsn, "what was acknowledged stays"),
            (world.change_files().len() == files.len(), "no uncommitted file stays"),
            (refolded.progress == archive.state().progress, "the checkpoint agrees with the log"),
        ];
        broken.extend(
            promises.into_iter().filter(|(kept, _)| !kept).map(|(_, promise)| format!("not true: {promise}")),
        );
        Ok::<_, walden::error::Error>(archive.state().number)
    };
    match judge() {
        Ok(manifests) => (broken, manifests),
        Err(error) => (vec![error.to_string()], 0),
    }
}

#[test]
fn no_schedule_breaks_a_promise() {
    let seeds = Vec::from_iter(0..3000);
    let run = |seeds: &mut dyn Iterator<Item = &u64>| {
        Ok(seeds.map(|seed| (*seed, simulate(*seed, Flaw::None))).collect::<Vec<_>>())
    };
    let outcomes = share_out(&seeds, 8, run).unwrap().concat();
    for (seed, (broken, _)) in &outcomes {
        assert!(broken.is_empty(), "seed {seed}: {broken:?}");
    }
    assert!(
        outcomes.iter().filter(|(_, (_, manifests))| *manifests > 32).count() > 100,
        "too few schedules reach a checkpoint"
    );
}

#[test]
fn a_schedule_is_the_same_every_time() {
    assert!((0..20).all(|seed| simulate(seed, Flaw::None) == simulate(seed, Flaw::None)));
}

#[test]
fn each_flaw_in_the_protocol_is_caught() {
    for (flaw, sign) in [
        (Flaw::StoreIgnoresTheCondition, "ignores conditional writes"),
        (Flaw::LogIgnoresTheCondition, "does not continue the log"),
        (Flaw::AcknowledgesBeforeCommitting, "past the archive"),
        (Flaw::SweepsBeforeClaiming, "is missing"),
    ] {
        assert!(
            (0..300).any(|seed| simulate(seed, flaw).0.iter().any(|broken| broken.contains(sign))),
            "{flaw:?}"
        );
    }
}
