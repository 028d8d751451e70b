#include "server/core/core.h"

#include <algorithm>
#include <future>

#include "common/job_folder.h"
#include "common/rpc.h"
#include "server/core/sweep.h"
#include "server/store/database.h"

namespace ballast {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(200);
// After a pass of the scheduler, this many times as long is left to other work.
constexpr int kScheduleRest = 9;

absl::StatusOr<std::string> MarkStorage(const Path& folder) {
  RETURN_IF_ERROR(MakeFolders(folder));
  if (!Exists(StorageMarker(folder)))
    RETURN_IF_ERROR(PublishFile(StorageMarker(folder), RandomHex(16)));
  return ReadFile(StorageMarker(folder), 1024);
}

// What ran when a backup was taken has gone on since, where the database cannot follow.
absl::Status CloseOutdatedJobs(Cluster& cluster, absl::Time now) {
  if (!cluster.store().TakeBackupFlag()) return absl::OkStatus();
  for (const auto& [id, record] : cluster.jobs()) {
    const bool ran = record.has_running() && !record.job().attempts().empty();
    if (record.job().has_end_time() || !(ran || record.has_snapshot() || FolderIsAhead(record)))
      continue;
    cluster
        .Change(id, now,
                [](Lifecycle& life) {
                  life.CloseAsOutdated();
                  return absl::OkStatus();
                })
        .IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Core>> Core::Open(const Path& database, ClusterOptions options) {
  RETURN_IF_ERROR(MakeFolders(database.parent_path()));
  absl::StatusOr<File> lock = LockFile(absl::StrCat(database.native(), ".lock"));
  if (absl::IsAlreadyExists(lock.status())) {
    return Invalid("Another ballast-server is using ", database.native(), ".");
  }
  RETURN_IF_ERROR(lock.status());
  ASSIGN_OR_RETURN(options.storage.id, MarkStorage(options.storage.folder));
  ASSIGN_OR_RETURN(auto writer, OpenWriter(database));
  std::unique_ptr<Core> core(
      new Core(*std::move(lock), database, Store(std::move(writer)), std::move(options)));
  // Before any thread, so that nothing is scheduled or swept first.
  std::vector<Work> first = {{.change = CloseOutdatedJobs, .done = {}, .status = {}}};
  core->Transact(first);
  RETURN_IF_ERROR(first.front().status);
  core->thread_ = std::thread(&Core::Run, core.get());
  core->janitor_ = std::thread(&Core::KeepTidy, core.get());
  return core;
}

Core::Core(File lock, const Path& database, Store writer, ClusterOptions options)
    : lock_(std::move(lock)),
      database_(database),
      readers_(database),
      writer_(std::move(writer)),
      cluster_(writer_, std::move(options)) {
  NoteClientCall();
}

Core::~Core() {
  {
    const std::scoped_lock lock(queue_mutex_);
    stopping_ = true;
  }
  work_came_.notify_all();
  mess_came_.notify_all();
  if (thread_.joinable()) thread_.join();
  if (janitor_.joinable()) janitor_.join();
}

void Core::Post(Change change, Done done) {
  const std::scoped_lock lock(queue_mutex_);
  queue_.push_back({.change = std::move(change), .done = std::move(done), .status = {}});
  work_came_.notify_one();
}

absl::Status Core::Write(const Change& change) {
  const auto result = std::make_shared<std::promise<absl::Status>>();
  std::future<absl::Status> durable = result->get_future();
  Post(std::cref(change), [result](const absl::Status& status) { result->set_value(status); });
  return durable.get();
}

void Core::Inspect(const std::function<void(const Cluster&)>& look) {
  const std::scoped_lock lock(cluster_mutex_);
  look(cluster_);
}

void Core::Subscribe(const std::string& node, int64_t session, std::shared_ptr<AgentFeed> feed) {
  const Subscription before =
      std::exchange(feeds_[node], {.session = session, .feed = std::move(feed)});
  if (before.feed) before.feed->Close(absl::AbortedError("This stream has been superseded."));
}

void Core::Run() {
  while (true) {
    std::vector<Work> batch;
    {
      std::unique_lock lock(queue_mutex_);
      const absl::Time due =
          cluster_.wants_schedule() && !stale_ ? std::min(next_tick_, next_schedule_) : next_tick_;
      work_came_.wait_for(lock,
                          absl::ToChronoMicroseconds(
                              std::clamp(due - absl::Now(), absl::ZeroDuration(), kTickInterval)),
                          [&] { return stopping_ || !queue_.empty(); });
      if (stopping_ && queue_.empty()) return;
      batch.swap(queue_);
    }
    Transact(batch);
    for (const Work& work : batch) {
      if (work.done) work.done(work.status);
    }
  }
}

void Core::Transact(std::vector<Work>& batch) {
  const std::scoped_lock lock(cluster_mutex_);
  const absl::Time now = absl::Now();
  const bool tick = now >= next_tick_ || next_tick_ - now > kTickInterval;
  if (tick) next_tick_ = now + kTickInterval;
  try {
    SQLite::Transaction transaction(writer_.database());
    if (std::exchange(stale_, true)) cluster_.Load(now);
    for (Work& work : batch) work.status = work.change(cluster_, now);
    if (tick) KeepTime(now);
    if (cluster_.wants_schedule() &&
        (now >= next_schedule_ || next_schedule_ - now > absl::Minutes(1))) {
      const absl::Time began = absl::Now();
      cluster_.Schedule(now);
      next_schedule_ =
          absl::Now() + std::min(absl::Seconds(1), kScheduleRest * (absl::Now() - began));
    }
    transaction.commit();
    stale_ = false;
    CarryOut(cluster_.TakeEffects());
  } catch (const SQLite::Exception& error) {
    stale_ = true;
    const absl::Status failure = DatabaseFailed(error);
    for (Work& work : batch) work.status = failure;
    // Agents attach again, and replay what the database lacks.
    for (const auto& [node, subscription] : std::exchange(feeds_, {}))
      subscription.feed->Close(failure);
  }
}

void Core::KeepTime(absl::Time now) {
  cluster_.Tick(now);
  watchers_.DropStalled(now);
  if (!std::ranges::all_of(cluster_.jobs(), [](const auto& entry) {
        return IsStopped(entry.second.job().state());
      })) {
    NoteClientCall();
  }
}

void Core::CarryOut(const Effects& effects) {
  std::set<std::string> nodes = effects.heard_nodes;
  nodes.insert(effects.nodes_with_new_orders.begin(), effects.nodes_with_new_orders.end());
  for (const std::string& name : nodes) {
    const auto subscription = feeds_.find(name);
    if (subscription == feeds_.end()) continue;
    const Cluster::NodeState& node = cluster_.nodes().at(name);
    if (node.session != subscription->second.session) {
      feeds_.extract(subscription)
          .mapped()
          .feed->Close(absl::AbortedError("The node was taken for lost."));
      continue;
    }
    v1::ServerMessage message;
    message.set_acknowledged(node.record.applied_sequence());
    if (effects.nodes_with_new_orders.contains(name))
      *message.mutable_orders() = cluster_.OrdersFor(name);
    subscription->second.feed->Push(std::move(message));
  }
  watchers_.Wake(effects.changed_jobs);
  metrics_.Observe(effects);
  if (effects.untidy_jobs.empty()) return;
  const std::scoped_lock lock(queue_mutex_);
  untidy_jobs_.insert(effects.untidy_jobs.begin(), effects.untidy_jobs.end());
  mess_came_.notify_one();
}

absl::StatusOr<std::string> Core::RenderMetrics() {
  std::map<std::string, int64_t> counts;
  RETURN_IF_ERROR(Read([&](Store& store) {
    counts = store.CountJobs();
    return absl::OkStatus();
  }));
  std::optional<Metrics::Reading> reading;
  Inspect([&](const Cluster& cluster) {
    if (!stale_) reading = Metrics::Read(cluster, absl::Now());
  });
  if (!reading) return absl::UnavailableError("The server's database is failing.");
  return metrics_.Render(*reading, counts);
}

// Deleting may be slow on shared storage, so it has a thread and holds no lock.
void Core::KeepTidy() {
  while (true) {
    std::string id;
    {
      std::unique_lock lock(queue_mutex_);
      mess_came_.wait(lock, [&] { return stopping_ || !untidy_jobs_.empty(); });
      if (untidy_jobs_.empty()) return;
      id = untidy_jobs_.extract(untidy_jobs_.begin()).value();
    }
    std::optional<v1::JobRecord> record;
    std::vector<StoredCheckpoint> listed;
    const absl::Status read = Read([&](Store& store) {
      record = store.FindJob(id);
      listed = store.ListCheckpoints(id);
      return absl::OkStatus();
    });
    if (read.ok() && record) SweepCheckpoints(*record, listed);
  }
}

}  // namespace ballast
