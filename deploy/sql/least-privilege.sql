-- Makes the role walden and the publication walden_tables, for `walden run --publication walden_tables`.
-- Run it once, as an administrator, in the database to archive:
--   psql -v password=... -f least-privilege.sql shop
\set ON_ERROR_STOP on
begin;

-- A table with row security also needs BYPASSRLS for its snapshot.
create role walden login replication password :'password';
grant connect on database :"DBNAME" to walden;
grant usage on schema public to walden;
grant select on all tables in schema public to walden;
grant select on all sequences in schema public to walden;
-- So that `walden doctor` sees other roles' transactions.
grant pg_read_all_stats to walden;

-- Default privileges belong to the role that makes a table, so set them for each that is likely to.
select format('alter default privileges for role %s in schema public grant select on %s to walden', owner::regrole, kind)
from (select relowner from pg_class where relnamespace = 'public'::regnamespace
      union select datdba from pg_database where datname = current_database()
      union select oid from pg_roles where rolname = current_user) owners (owner),
     unnest(array['tables', 'sequences']) kind
\gexec

create publication walden_tables;
-- From 18 on, UPDATE fails if the replica identity has a generated column that is not published.
select 'alter publication walden_tables set (publish_generated_columns = stored)'
where current_setting('server_version_num')::int >= 180000
\gexec

-- Publishing a table with no usable replica identity makes the application's UPDATE and DELETE fail.
with usable as (
    select c.oid, c.relkind, c.relreplident
    from pg_class c
    where relnamespace = 'public'::regnamespace and relkind in ('r', 'p') and relpersistence = 'p'
      and not exists (select from pg_depend where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e')
      and case relreplident
          -- A virtual column cannot be published.
          when 'f' then not exists (select from pg_attribute where attrelid = c.oid and attgenerated = 'v')
          else exists (select from pg_index
                       where indrelid = c.oid and indisvalid and indimmediate
                         and case relreplident when 'd' then indisprimary when 'i' then indisreplident end)
          end)
select format('alter publication walden_tables add table only %s', oid::regclass)
from usable u
-- A partitioned table brings its future partitions, which inherit a primary key but no other identity.
where relkind = 'r'
   or relreplident = 'd'
      and not exists (select from pg_partition_tree(u.oid) where isleaf and relid not in (select oid from usable))
\gexec

commit;

select oid::regclass as "not published"
from pg_class
where relnamespace = 'public'::regnamespace and relkind = 'r'
  and relname not in (select tablename from pg_publication_tables where pubname = 'walden_tables')
order by relname;
