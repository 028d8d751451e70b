#include "server/store/store.h"

#include "absl/strings/str_cat.h"
#include "server/store/query.h"

namespace ballast {
namespace {

v1::JobRecord WithoutAttempts(v1::JobRecord record) {
  record.mutable_job()->clear_attempts();
  return record;
}

}  // namespace

void Store::InsertJob(const v1::JobRecord& record, const std::string& request_id) {
  const v1::Job& job = record.job();
  Query(
      "INSERT INTO jobs (id, request_id, name, user, state, create_time, record, facts) "
      "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
      job.id(), NullUnless(!request_id.empty(), request_id), job.name(), job.user(),
      v1::Job::State_Name(job.state()), job.create_time(), record, FactsOf(job))
      .exec();
}

void Store::UpdateJob(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  Query(
      "UPDATE jobs SET name = ?, state = ?, end_time = ?, stored_bytes = ?, record = ?, facts = ? "
      "WHERE id = ?",
      job.name(), v1::Job::State_Name(job.state()), NullUnless(job.has_end_time(), job.end_time()),
      job.stored_bytes(), WithoutAttempts(record), FactsOf(job), job.id())
      .exec();
}

void Store::PutAttempt(const std::string& job_id, const v1::Attempt& attempt) {
  Query("INSERT OR REPLACE INTO attempts VALUES (?, ?, ?, ?)", job_id, attempt.number(),
        NullUnless(attempt.has_end_time(), v1::Attempt::Cause_Name(attempt.cause())), attempt)
      .exec();
}

v1::JobRecord Store::ReadJob(const SQLite::Column& blob) {
  auto record = Parse<v1::JobRecord>(blob);
  auto& query =
      Query("SELECT record FROM attempts WHERE job_id = ? ORDER BY number", record.job().id());
  while (query.executeStep()) {
    *record.mutable_job()->add_attempts() = Parse<v1::Attempt>(query.getColumn(0));
  }
  return record;
}

// Statements are always run to their end: one left open would pin an old view of the database.
std::vector<v1::JobRecord> Store::ReadJobs(SQLite::Statement& query) {
  std::vector<v1::JobRecord> records;
  while (query.executeStep()) records.push_back(ReadJob(query.getColumn(0)));
  return records;
}

std::optional<v1::JobRecord> Store::FindJob(const std::string& id) {
  return FirstOf(ReadJobs(Query("SELECT record FROM jobs WHERE id = ?", id)));
}

std::optional<v1::JobRecord> Store::FindRequest(const std::string& request_id) {
  return FirstOf(ReadJobs(Query("SELECT record FROM jobs WHERE request_id = ?", request_id)));
}

std::vector<std::string> Store::JobIds() { return TextsFrom(Query("SELECT id FROM jobs")); }

void Store::UpgradeJobs() {
  constexpr int kWholeEpochs = 2;
  const std::string sql = "SELECT record FROM jobs WHERE facts IS NULL LIMIT 1000";
  for (auto some = ReadJobs(Query(sql)); !some.empty(); some = ReadJobs(Query(sql))) {
    for (v1::JobRecord& record : some) {
      v1::Job& job = *record.mutable_job();
      const google::protobuf::UnknownFieldSet& old = job.spec().training().unknown_fields();
      for (int index = 0; index < old.field_count(); ++index) {
        if (old.field(index).number() != kWholeEpochs) continue;
        job.mutable_spec()->mutable_training()->set_epochs(
            static_cast<double>(old.field(index).varint()));
      }
      // Unset, it meant an evaluation at the end alone.
      if (record.plan().has_validation() && !job.spec().training().has_evaluate_every())
        job.mutable_spec()->mutable_training()->set_evaluate_every(0);
      record.DiscardUnknownFields();
      job.set_epoch_rows(record.plan().train().rows());
      *job.mutable_results() = ReadResults(job);
      UpdateJob(record);
    }
  }
}

std::vector<v1::JobRecord> Store::RecentJobs(absl::Time since) {
  return ReadJobs(
      Query("SELECT record FROM jobs WHERE end_time IS NULL OR end_time > ?", ToProto(since)));
}

void Store::DeleteJob(const std::string& id) {
  for (int cause = v1::Attempt::Cause_MIN; cause <= v1::Attempt::Cause_MAX; ++cause) {
    Query(
        "DELETE FROM job_causes WHERE cause = ? AND sequence = (SELECT sequence FROM jobs WHERE id "
        "= ?)",
        v1::Attempt::Cause_Name(cause), id)
        .exec();
  }
  for (const char* table : {"attempts", "steps", "step_summaries", "events", "checkpoints",
                            "evaluations", "settings", "trackers", "exports"}) {
    Query(absl::StrCat("DELETE FROM ", table, " WHERE job_id = ?"), id).exec();
  }
  Query("DELETE FROM jobs WHERE id = ?", id).exec();
}

void Store::AddEvent(const std::string& job_id, const v1::Event& event) {
  Query("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", job_id, event.number(), event.time(),
        v1::Event::Kind_Name(event.kind()), event.attempt(), event.step(), event.message())
      .exec();
}

std::vector<v1::Event> Store::ListEvents(const std::string& job_id, int64_t after, int limit) {
  auto& query =
      Query("SELECT * FROM events WHERE job_id = ? AND number > ? ORDER BY number LIMIT ?", job_id,
            after, limit);
  std::vector<v1::Event> events;
  while (query.executeStep()) {
    v1::Event& event = events.emplace_back();
    event.set_number(query.getColumn("number"));
    *event.mutable_time() = TimeIn(query.getColumn("time"));
    v1::Event::Kind kind = v1::Event::KIND_UNSPECIFIED;
    std::ignore = v1::Event::Kind_Parse(query.getColumn("kind").getString(), &kind);
    event.set_kind(kind);
    event.set_attempt(query.getColumn("attempt"));
    event.set_step(query.getColumn("step"));
    event.set_message(query.getColumn("message").getString());
  }
  return events;
}

void Store::PutCheckpoint(const std::string& job_id, const StoredCheckpoint& stored) {
  const v1::Checkpoint& checkpoint = stored.checkpoint;
  Query(
      "INSERT INTO checkpoints (job_id, path, step, state, record, train_state) "
      "VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (path) DO UPDATE SET state = ?4, record = ?5",
      job_id, checkpoint.path(), checkpoint.step(), v1::Checkpoint::State_Name(checkpoint.state()),
      checkpoint, stored.state)
      .exec();
}

void Store::MoveCheckpoint(StoredCheckpoint stored, const std::string& path) {
  stored.checkpoint.set_path(path);
  Query("UPDATE checkpoints SET path = ?, record = ? WHERE sequence = ?", path, stored.checkpoint,
        stored.sequence)
      .exec();
}

void Store::DeleteCheckpoint(const std::string& path) {
  Query("DELETE FROM checkpoints WHERE path = ?", path).exec();
}

std::vector<StoredCheckpoint> Store::ListCheckpoints(const std::string& job_id, int64_t after,
                                                     int limit) {
  auto& query = Query(
      "SELECT sequence, record, train_state FROM checkpoints WHERE job_id = ? AND sequence > ? "
      "ORDER BY sequence LIMIT ?",
      job_id, after, limit);
  std::vector<StoredCheckpoint> checkpoints;
  while (query.executeStep()) {
    checkpoints.push_back({.sequence = query.getColumn(0),
                           .checkpoint = Parse<v1::Checkpoint>(query.getColumn(1)),
                           .state = Parse<v1::TrainState>(query.getColumn(2))});
  }
  return checkpoints;
}

void Store::PutNode(const v1::NodeRecord& record) {
  Query("INSERT OR REPLACE INTO nodes VALUES (?, ?)", record.node().name(), record).exec();
}

void Store::DeleteNode(const std::string& name) {
  Query("DELETE FROM nodes WHERE name = ?", name).exec();
}

std::vector<v1::NodeRecord> Store::ListNodes() {
  return ParseAll<v1::NodeRecord>(Query("SELECT record FROM nodes ORDER BY name"));
}

void Store::PutToken(const StoredToken& stored) {
  Query(
      "INSERT INTO tokens (id, hash, record) VALUES (?, ?, ?) ON CONFLICT (id) DO UPDATE SET "
      "record = ?3",
      stored.token.id(), stored.hash, stored.token)
      .exec();
}

std::vector<StoredToken> Store::ListTokens(int64_t after, int limit) {
  auto& query = Query(
      "SELECT sequence, hash, record FROM tokens WHERE sequence > ? ORDER BY sequence LIMIT ?",
      after, limit);
  std::vector<StoredToken> tokens;
  while (query.executeStep()) {
    tokens.push_back({.sequence = query.getColumn(0),
                      .hash = query.getColumn(1),
                      .token = Parse<v1::Token>(query.getColumn(2))});
  }
  return tokens;
}

bool Store::SetStorageFolder(const std::string& folder) {
  Query("DELETE FROM storage WHERE folder != ?", folder).exec();
  return Query("INSERT INTO storage SELECT ? WHERE NOT EXISTS (SELECT * FROM storage)", folder)
             .exec() > 0;
}

}  // namespace ballast
