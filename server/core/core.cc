#include "server/core/core.h"

#include <algorithm>

#include "common/log.h"
#include "server/core/sweep.h"
#include "server/store/database.h"

namespace ballast {
namespace {

constexpr std::chrono::milliseconds kTickInterval(200);

absl::Status DatabaseFailed(const SQLite::Exception& error) {
  Log("The database failed: ", error.what());
  return absl::UnavailableError(absl::StrCat("The server's database failed: ", error.what(), "."));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Core>> Core::Open(const Path& database, const Path& storage) {
  RETURN_IF_ERROR(MakeFolders(database.parent_path()));
  RETURN_IF_ERROR(MakeFolders(storage));
  absl::StatusOr<File> lock = LockFile(absl::StrCat(database.native(), ".lock"));
  if (absl::IsAlreadyExists(lock.status())) {
    return Invalid("Another ballast-server is using ", database.native(), ".");
  }
  RETURN_IF_ERROR(lock.status());
  ASSIGN_OR_RETURN(auto writer, OpenWriter(database));
  ASSIGN_OR_RETURN(auto reader, OpenReader(database));
  std::unique_ptr<Core> core(
      new Core(*std::move(lock), Store(std::move(writer)), Store(std::move(reader)), storage));
  RETURN_IF_ERROR(core->Write([](Cluster&, absl::Time) { return absl::OkStatus(); }));
  return core;
}

Core::Core(File lock, Store writer, Store reader, const Path& storage)
    : lock_(std::move(lock)),
      reader_(std::move(reader)),
      writer_(std::move(writer)),
      cluster_(writer_, storage),
      last_busy_(absl::Now()),
      clock_([this] { KeepTime(); }),
      janitor_([this] { KeepTidy(); }) {}

Core::~Core() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  clock_.join();
  janitor_.join();
}

absl::Status Core::Write(const std::function<absl::Status(Cluster&, absl::Time)>& change) {
  const std::scoped_lock lock(mutex_);
  const absl::Time now = absl::Now();
  changed_.notify_all();  // Waiters run once the lock is free.
  try {
    const int changes_before = writer_.database().getTotalChanges();
    SQLite::Transaction transaction(writer_.database());
    if (std::exchange(stale_, true)) cluster_.Load(now);
    const absl::Status status = change(cluster_, now);
    transaction.commit();
    stale_ = false;
    if (writer_.database().getTotalChanges() != changes_before) ++commits_;
    CarryOut(cluster_.TakeEffects());
    return status;
  } catch (const SQLite::Exception& error) {
    stale_ = true;
    return DatabaseFailed(error);
  }
}

absl::Status Core::Read(const std::function<absl::Status(Store&)>& query) {
  const std::scoped_lock lock(reader_mutex_);
  try {
    const SQLite::Transaction view(reader_.database());
    return query(reader_);
  } catch (const SQLite::Exception& error) {
    return DatabaseFailed(error);
  }
}

void Core::CarryOut(const Effects& effects) {
  for (const std::string& node : effects.nodes_with_new_orders) ++orders_versions_[node];
  untidy_jobs_.insert(effects.untidy_jobs.begin(), effects.untidy_jobs.end());
  metrics_.Observe(effects);
}

std::optional<v1::ServerMessage> Core::NextMessage(Feed& feed) {
  std::unique_lock lock(mutex_);
  const Cluster::NodeState& node = cluster_.node(feed.node);
  const int64_t& version = orders_versions_[feed.node];
  // Nothing that the database lacks may reach an agent.
  const auto over = [&] { return stopping_ || stale_ || node.session != feed.session; };
  changed_.wait(lock, [&] {
    return over() || version != feed.orders_version ||
           node.record.applied_sequence() != feed.acknowledged;
  });
  if (over()) return std::nullopt;
  v1::ServerMessage message;
  message.set_acknowledged(feed.acknowledged = node.record.applied_sequence());
  if (std::exchange(feed.orders_version, version) != version) {
    *message.mutable_orders() = cluster_.OrdersFor(feed.node);
  }
  return message;
}

int64_t Core::AwaitCommit(int64_t seen, absl::Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, absl::ToChronoMilliseconds(timeout), [&] { return commits_ > seen; });
  return commits_;
}

std::vector<v1::Node> Core::Nodes() {
  const std::scoped_lock lock(mutex_);
  return cluster_.Nodes();
}

absl::StatusOr<std::string> Core::RenderMetrics() {
  std::map<std::string, int64_t> counts;
  RETURN_IF_ERROR(Read([&](Store& store) {
    counts = store.CountJobs();
    return absl::OkStatus();
  }));
  const std::scoped_lock lock(mutex_);
  if (stale_) return absl::UnavailableError("The server's database is failing.");
  return metrics_.Render(cluster_, counts);
}

void Core::NoteClientCall() {
  const std::scoped_lock lock(mutex_);
  last_busy_ = absl::Now();
}

absl::Duration Core::IdleTime() {
  const std::scoped_lock lock(mutex_);
  return absl::Now() - last_busy_;
}

void Core::KeepTime() {
  while (true) {
    // A failure is logged, and the next tick tries again.
    Write([&](Cluster& cluster, absl::Time now) {
      cluster.Tick(now);
      if (!std::ranges::all_of(cluster.jobs(), [](const auto& entry) {
            return IsStopped(entry.second.job().state());
          })) {
        last_busy_ = now;
      }
      return absl::OkStatus();
    }).IgnoreError();
    std::unique_lock lock(mutex_);
    if (changed_.wait_for(lock, kTickInterval, [&] { return stopping_; })) return;
  }
}

// Deleting may be slow on shared storage, so it has a thread and holds no lock.
void Core::KeepTidy() {
  while (true) {
    std::string id;
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || !untidy_jobs_.empty(); });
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
