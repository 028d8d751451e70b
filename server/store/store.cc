#include "server/store/store.h"

#include "common/units.h"

namespace ballast {
namespace {

using google::protobuf::Timestamp;

template <typename Value>
void Bind(SQLite::Statement& query, int index, const Value& value) {
  if constexpr (std::is_same_v<Value, Timestamp>) {
    query.bind(index, absl::ToUnixMicros(FromProto(value)));
  } else if constexpr (std::is_base_of_v<google::protobuf::Message, Value>) {
    const std::string bytes = value.SerializeAsString();
    query.bind(index, bytes.data(), static_cast<int>(bytes.size()));
  } else if constexpr (requires { value.has_value(); }) {
    value ? Bind(query, index, *value) : query.bind(index);
  } else {
    query.bind(index, value);
  }
}

template <typename Value>
std::optional<Value> NullUnless(bool present, const Value& value) {
  return present ? std::optional(value) : std::nullopt;
}

template <typename Message>
Message Parse(const SQLite::Column& blob) {
  Message message;
  if (!message.ParseFromString(blob.getString())) throw SQLite::Exception("a record is corrupt");
  return message;
}

Timestamp TimeIn(const SQLite::Column& column) {
  return ToProto(absl::FromUnixMicros(column.getInt64()));
}

v1::JobRecord WithoutAttempts(v1::JobRecord record) {
  record.mutable_job()->clear_attempts();
  return record;
}

}  // namespace

template <typename... Values>
SQLite::Statement& Store::Query(const std::string& sql, const Values&... values) {
  SQLite::Statement& query = statements_.try_emplace(sql, *db_, sql).first->second;
  query.tryReset();  // It would repeat the last run's error.
  if constexpr (sizeof...(values) > 0) {
    int index = 0;
    (Bind(query, ++index, values), ...);
  }
  return query;
}

void Store::InsertJob(const v1::JobRecord& record, const std::string& request_id) {
  const v1::Job& job = record.job();
  Query(
      "INSERT INTO jobs (id, request_id, name, user, state, create_time, record) "
      "VALUES (?, ?, ?, ?, ?, ?, ?)",
      job.id(), NullUnless(!request_id.empty(), request_id), job.name(), job.user(),
      v1::Job::State_Name(job.state()), job.create_time(), record)
      .exec();
}

void Store::UpdateJob(const v1::JobRecord& record) {
  const v1::Job& job = record.job();
  Query("UPDATE jobs SET name = ?, state = ?, end_time = ?, record = ? WHERE id = ?", job.name(),
        v1::Job::State_Name(job.state()), NullUnless(job.has_end_time(), job.end_time()),
        WithoutAttempts(record), job.id())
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
  std::vector<v1::JobRecord> found = ReadJobs(Query("SELECT record FROM jobs WHERE id = ?", id));
  return found.empty() ? std::nullopt : std::optional(std::move(found.front()));
}

std::optional<v1::JobRecord> Store::FindRequest(const std::string& request_id) {
  std::vector<v1::JobRecord> found =
      ReadJobs(Query("SELECT record FROM jobs WHERE request_id = ?", request_id));
  return found.empty() ? std::nullopt : std::optional(std::move(found.front()));
}

std::vector<v1::JobRecord> Store::RecentJobs(absl::Time since) {
  return ReadJobs(
      Query("SELECT record FROM jobs WHERE end_time IS NULL OR end_time > ?", ToProto(since)));
}

std::vector<std::pair<int64_t, v1::Job>> Store::ListJobs(const v1::ListJobsRequest& filter,
                                                         int64_t before, int limit) {
  // A statement for each mix of filters, so that each can use its index.
  std::string sql = "SELECT sequence, record FROM jobs WHERE sequence < ?1";
  if (filter.state() != v1::Job::STATE_UNSPECIFIED) sql += " AND state = ?2";
  if (!filter.name().empty()) sql += " AND name = ?3";
  auto& query = Query(sql + " ORDER BY sequence DESC LIMIT ?4", before,
                      v1::Job::State_Name(filter.state()), filter.name(), limit);
  std::vector<std::pair<int64_t, v1::Job>> jobs;
  while (query.executeStep()) {
    jobs.emplace_back(query.getColumn(0).getInt64(), ReadJob(query.getColumn(1)).job());
  }
  return jobs;
}

std::map<std::string, int64_t> Store::CountJobs() {
  auto& query = Query("SELECT state, count(*) FROM jobs GROUP BY state");
  std::map<std::string, int64_t> counts;
  while (query.executeStep()) counts[query.getColumn(0).getString()] = query.getColumn(1);
  return counts;
}

void Store::PutStep(const std::string& job_id, const v1::Step& step) {
  Query("INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", job_id,
        step.step(), step.attempt(), step.loss(), step.grad_norm(), step.learning_rate(),
        step.loss_scale(), step.overflows(), step.target_tokens(), step.seconds(), step.end_time(),
        NullUnless(step.has_validation_loss(), step.validation_loss()))
      .exec();
}

double Store::SecondsOfStepsAfter(const std::string& job_id, int step) {
  auto& query =
      Query("SELECT total(seconds) FROM steps WHERE job_id = ? AND step > ?", job_id, step);
  double seconds = 0;
  while (query.executeStep()) seconds = query.getColumn(0).getDouble();
  return seconds;
}

void Store::DeleteStepsAfter(const std::string& job_id, int step) {
  Query("DELETE FROM steps WHERE job_id = ? AND step > ?", job_id, step).exec();
}

std::vector<v1::Step> Store::ListSteps(const std::string& job_id, int64_t after, int limit) {
  auto& query = Query("SELECT * FROM steps WHERE job_id = ? AND step > ? ORDER BY step LIMIT ?",
                      job_id, after, limit);
  std::vector<v1::Step> steps;
  while (query.executeStep()) {
    v1::Step& step = steps.emplace_back();
    step.set_step(query.getColumn("step"));
    step.set_attempt(query.getColumn("attempt"));
    step.set_loss(query.getColumn("loss"));
    step.set_grad_norm(query.getColumn("grad_norm"));
    step.set_learning_rate(query.getColumn("learning_rate"));
    step.set_loss_scale(query.getColumn("loss_scale"));
    step.set_overflows(query.getColumn("overflows"));
    step.set_target_tokens(query.getColumn("target_tokens"));
    step.set_seconds(query.getColumn("seconds"));
    *step.mutable_end_time() = TimeIn(query.getColumn("end_time"));
    if (const auto loss = query.getColumn("validation_loss"); !loss.isNull()) {
      step.set_validation_loss(loss);
    }
  }
  return steps;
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

std::vector<v1::NodeRecord> Store::ListNodes() {
  auto& query = Query("SELECT record FROM nodes ORDER BY name");
  std::vector<v1::NodeRecord> nodes;
  while (query.executeStep()) nodes.push_back(Parse<v1::NodeRecord>(query.getColumn(0)));
  return nodes;
}

}  // namespace ballast
