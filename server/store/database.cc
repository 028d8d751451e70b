#include "server/store/database.h"

#include <fcntl.h>
#include <sys/vfs.h>

#include <array>
#include <map>

namespace ballast {
namespace {

constexpr int kBusyTimeoutMs = 5000;
constexpr int kApplicationId = 0x42616c6c;  // "Ball"

// Times are microseconds since 1970. Blobs are protobuf messages, named in the comments.
constexpr std::array kMigrations = {
    R"sql(
CREATE TABLE jobs (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  request_id TEXT UNIQUE,
  name TEXT NOT NULL,
  user TEXT NOT NULL,
  state TEXT NOT NULL,
  create_time INTEGER NOT NULL,
  end_time INTEGER,
  stored_bytes INTEGER NOT NULL DEFAULT 0,
  record BLOB NOT NULL  -- JobRecord
) STRICT;
CREATE INDEX jobs_by_state ON jobs (state);
CREATE INDEX jobs_by_name ON jobs (name);
CREATE INDEX jobs_by_user ON jobs (user);
CREATE INDEX jobs_by_user_and_state ON jobs (user, state);
CREATE INDEX jobs_by_creation ON jobs (create_time);
CREATE INDEX jobs_by_end ON jobs (end_time);
CREATE INDEX jobs_with_files ON jobs (user, stored_bytes) WHERE stored_bytes > 0;

-- Each cause for which some attempt of a job has ended.
CREATE TABLE job_causes (
  cause TEXT NOT NULL,
  sequence INTEGER NOT NULL,
  PRIMARY KEY (cause, sequence)
) STRICT, WITHOUT ROWID;

-- A row for each attempt. It outlives the job.
CREATE TABLE usage (
  job_sequence INTEGER NOT NULL,
  attempt INTEGER NOT NULL,
  user TEXT NOT NULL,
  gpus INTEGER NOT NULL,
  cpu_slots INTEGER NOT NULL,
  start_time INTEGER NOT NULL,
  end_time INTEGER,
  PRIMARY KEY (job_sequence, attempt)
) STRICT, WITHOUT ROWID;

CREATE TABLE attempts (
  job_id TEXT NOT NULL,
  number INTEGER NOT NULL,
  cause TEXT,
  record BLOB NOT NULL,  -- Attempt
  PRIMARY KEY (job_id, number)
) STRICT;

CREATE TABLE steps (
  job_id TEXT NOT NULL,
  step INTEGER NOT NULL,
  attempt INTEGER NOT NULL,
  loss REAL NOT NULL,
  grad_norm REAL NOT NULL,
  learning_rate REAL NOT NULL,
  loss_scale REAL NOT NULL,
  overflows INTEGER NOT NULL,
  target_tokens INTEGER NOT NULL,
  seconds REAL NOT NULL,
  end_time INTEGER NOT NULL,
  validation_loss REAL,
  saved INTEGER NOT NULL DEFAULT 0,  -- 1 if a checkpoint of this step was committed
  PRIMARY KEY (job_id, step)
) STRICT, WITHOUT ROWID;

-- Each whole run of 64 steps, up to `step`, so that a long job's plot needs few rows.
CREATE TABLE step_summaries (
  job_id TEXT NOT NULL,
  step INTEGER NOT NULL,
  steps INTEGER NOT NULL,
  loss_sum REAL NOT NULL,
  loss_min REAL NOT NULL,
  loss_max REAL NOT NULL,
  grad_norm_sum REAL NOT NULL,
  grad_norm_max REAL NOT NULL,
  loss_scale_min REAL NOT NULL,
  overflows INTEGER NOT NULL,
  saved INTEGER NOT NULL,
  validation_loss REAL,
  PRIMARY KEY (job_id, step)
) STRICT, WITHOUT ROWID;

CREATE TABLE events (
  job_id TEXT NOT NULL,
  number INTEGER NOT NULL,
  time INTEGER NOT NULL,
  kind TEXT NOT NULL,
  attempt INTEGER NOT NULL,
  step INTEGER NOT NULL,
  message TEXT NOT NULL,
  PRIMARY KEY (job_id, number)
) STRICT, WITHOUT ROWID;

CREATE TABLE checkpoints (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  job_id TEXT NOT NULL,
  path TEXT NOT NULL UNIQUE,
  step INTEGER NOT NULL,
  state TEXT NOT NULL,
  record BLOB NOT NULL,  -- Checkpoint
  train_state BLOB NOT NULL  -- TrainState
) STRICT;
CREATE INDEX checkpoints_by_job ON checkpoints (job_id);

CREATE TABLE nodes (
  name TEXT PRIMARY KEY,
  record BLOB NOT NULL  -- NodeRecord
) STRICT;

CREATE TABLE tokens (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  hash TEXT NOT NULL UNIQUE,  -- SHA-256 of the secret, in hexadecimal
  record BLOB NOT NULL  -- Token
) STRICT;

-- 'backup' is set in a copy that `ballast backup` made, until a server has started on it.
CREATE TABLE flags (name TEXT PRIMARY KEY) STRICT;
)sql",
    R"sql(
DROP TABLE flags;

-- One row: the storage folder that the jobs' records were last brought up to date with.
CREATE TABLE storage (folder TEXT NOT NULL) STRICT;
)sql",
    R"sql(
-- JSON objects: a script's own values by name, and their means.
ALTER TABLE steps ADD COLUMN logged TEXT;
ALTER TABLE step_summaries ADD COLUMN logged TEXT;
)sql",
    R"sql(
-- A JSON object of what jobs are filtered and sorted by. Null until Store::UpgradeJobs has run.
ALTER TABLE jobs ADD COLUMN facts TEXT;
CREATE INDEX jobs_to_upgrade ON jobs (id) WHERE facts IS NULL;

ALTER TABLE steps ADD COLUMN tokens INTEGER NOT NULL DEFAULT 0;
ALTER TABLE steps ADD COLUMN rows_seen INTEGER NOT NULL DEFAULT 0;
ALTER TABLE steps ADD COLUMN batch_rows INTEGER NOT NULL DEFAULT 0;
ALTER TABLE steps ADD COLUMN evaluation_seconds REAL NOT NULL DEFAULT 0;
CREATE INDEX evaluated_steps ON steps (job_id, step) WHERE validation_loss IS NOT NULL;
CREATE INDEX best_steps ON steps (job_id, validation_loss, step) WHERE validation_loss IS NOT NULL;

ALTER TABLE step_summaries ADD COLUMN learning_rate_sum REAL NOT NULL DEFAULT 0;
ALTER TABLE step_summaries ADD COLUMN tokens REAL NOT NULL DEFAULT 0;
ALTER TABLE step_summaries ADD COLUMN seconds REAL NOT NULL DEFAULT 0;
UPDATE step_summaries AS run SET (learning_rate_sum, tokens, seconds) = (
  SELECT total(learning_rate), total(target_tokens), total(steps.seconds) FROM steps
  WHERE job_id = run.job_id AND step > (run.step - 1) / 64 * 64 AND step <= run.step);

CREATE TABLE evaluations (
  job_id TEXT NOT NULL,
  step INTEGER NOT NULL,
  record BLOB NOT NULL,  -- Evaluation
  PRIMARY KEY (job_id, step)
) STRICT;

-- What the job's steps were made with, from each point at which that changed.
CREATE TABLE settings (
  job_id TEXT NOT NULL,
  after_step INTEGER NOT NULL,
  record BLOB NOT NULL,  -- Settings
  PRIMARY KEY (job_id, after_step)
) STRICT;

-- A job needs the lender's inputs, and that checkpoint, until it has its own.
CREATE TABLE loans (
  borrower TEXT PRIMARY KEY,
  lender TEXT NOT NULL,
  checkpoint TEXT NOT NULL
) STRICT;
CREATE INDEX loans_by_lender ON loans (lender);
-- The folders of deleted jobs, which go once their last loan has ended.
CREATE TABLE deferred_deletions (job_id TEXT PRIMARY KEY, folder TEXT NOT NULL) STRICT;

CREATE TABLE sweeps (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  request_id TEXT UNIQUE,
  name TEXT NOT NULL,
  end_time INTEGER,
  record BLOB NOT NULL  -- SweepRecord
) STRICT;

CREATE TABLE exports (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  id TEXT NOT NULL UNIQUE,
  job_id TEXT NOT NULL,
  record BLOB NOT NULL  -- ExportRecord
) STRICT;
CREATE INDEX exports_by_job ON exports (job_id);

-- How far each tracker has a job's steps, and whether more may be owed.
CREATE TABLE trackers (
  job_id TEXT NOT NULL,
  tracker TEXT NOT NULL,
  step INTEGER NOT NULL DEFAULT -1,
  due INTEGER NOT NULL DEFAULT 1,
  PRIMARY KEY (job_id, tracker)
) STRICT, WITHOUT ROWID;
CREATE INDEX due_trackers ON trackers (job_id) WHERE due;

-- Those that are yet to be posted.
CREATE TABLE notifications (
  sequence INTEGER PRIMARY KEY AUTOINCREMENT,
  job_id TEXT NOT NULL,
  url TEXT NOT NULL,
  text TEXT NOT NULL,
  time INTEGER NOT NULL
) STRICT;
)sql",
};

// SQLite copies a database's permissions to its log.
absl::Status MakePrivateFile(const Path& path) {
  RETURN_IF_ERROR(File::Open(path, O_WRONLY | O_CREAT, 0600).status());
  for (const char* suffix : {"", "-wal", "-shm"}) Restrict(path.native() + suffix, 0600);
  return absl::OkStatus();
}

absl::Status Migrate(SQLite::Database& db, const Path& path,
                     std::span<const char* const> migrations) {
  const bool empty = db.execAndGet("SELECT count(*) FROM sqlite_schema").getInt() == 0;
  if (!empty && db.execAndGet("PRAGMA application_id").getInt() != kApplicationId) {
    return Invalid(path.native(), " is some other program's database.");
  }
  const int version = db.execAndGet("PRAGMA user_version").getInt();
  const int newest = static_cast<int>(migrations.size());
  if (version > newest) {
    return Invalid(path.native(), " has schema ", version, ", and this release knows up to ",
                   newest, ". Upgrade Ballast.");
  }
  db.exec("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL");
  if (version == newest) return absl::OkStatus();
  if (!empty) {
    const std::string copy = absl::StrCat(path.native(), ".v", version, ".backup");
    RETURN_IF_ERROR(MakePrivateFile(copy));
    db.backup(copy.c_str(), SQLite::Database::Save);
  }
  SQLite::Transaction transaction(db);
  for (const char* migration : migrations.subspan(version)) db.exec(migration);
  db.exec(
      absl::StrCat("PRAGMA application_id = ", kApplicationId, "; PRAGMA user_version = ", newest));
  transaction.commit();
  return absl::OkStatus();
}

}  // namespace

std::span<const char* const> Migrations() { return kMigrations; }

absl::Status CheckIsLocal(const Path& database) {
  // The write-ahead log needs locks, and memory that is shared through the file.
  static const std::map<uint32_t, std::string_view> kUnsafe = {
      {0x6969, "NFS"},        {0x517b, "SMB"},        {0xff534d42, "CIFS"},
      {0xfe534d42, "SMB"},    {0x0bd00bd0, "Lustre"}, {0x47504653, "GPFS"},
      {0x00c36400, "Ceph"},   {0x19830326, "BeeGFS"}, {0x5346414f, "AFS"},
      {0x6b414653, "AFS"},    {0x65735546, "FUSE"},   {0x01021997, "9P"},
      {0x7461636f, "OCFS2"},  {0x01161970, "GFS2"},   {0xaad7aaea, "PanFS"},
      {0x18031977, "WekaFS"}, {0x786f4256, "vboxsf"}, {0x20030528, "OrangeFS"}};
  struct statfs info{};
  // Its folder may not have been made yet.
  Path folder = database.parent_path();
  while (statfs(folder.c_str(), &info) != 0 && folder.has_relative_path())
    folder = folder.parent_path();
  const auto found = kUnsafe.find(static_cast<uint32_t>(info.f_type));
  if (found == kUnsafe.end()) return absl::OkStatus();
  return Invalid(database.native(), " is on ", found->second,
                 ", whose locks SQLite cannot trust. Point BALLAST_HOME or --database at a local "
                 "disk; --storage may stay shared.");
}

absl::StatusOr<std::unique_ptr<SQLite::Database>> OpenWriter(
    const Path& path, std::span<const char* const> migrations) try {
  if (path != ":memory:") RETURN_IF_ERROR(MakePrivateFile(path));
  auto db = std::make_unique<SQLite::Database>(
      path.native(), SQLite::OPEN_READWRITE | SQLite::OPEN_CREATE, kBusyTimeoutMs);
  RETURN_IF_ERROR(Migrate(*db, path, migrations));
  return db;
} catch (const SQLite::Exception& error) {
  return absl::UnavailableError(absl::StrCat(path.native(), ": ", error.what()));
}

absl::Status BackUp(const Path& database, const Path& copy) try {
  RETURN_IF_ERROR(MakePrivateFile(copy));
  SQLite::Database(database.native(), SQLite::OPEN_READONLY, kBusyTimeoutMs)
      .backup(copy.c_str(), SQLite::Database::Save);
  SQLite::Database(copy.native(), SQLite::OPEN_READWRITE).exec("PRAGMA journal_mode = DELETE");
  return absl::OkStatus();
} catch (const SQLite::Exception& error) {
  return absl::InternalError(absl::StrCat(copy.native(), ": ", error.what()));
}

absl::StatusOr<std::unique_ptr<SQLite::Database>> OpenReader(const Path& path) try {
  auto reader =
      std::make_unique<SQLite::Database>(path.native(), SQLite::OPEN_READONLY, kBusyTimeoutMs);
  reader->exec("PRAGMA schema_version");  // Only a read opens the write-ahead log.
  return reader;
} catch (const SQLite::Exception& error) {
  return absl::UnavailableError(absl::StrCat(path.native(), ": ", error.what()));
}

}  // namespace ballast
