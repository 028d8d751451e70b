#include "server/core/core.h"

#include <algorithm>
#include <future>

#include "common/base/log.h"
#include "common/remote/s3_store.h"
#include "common/rpc/rpc.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"
#include "server/job/checkpoints.h"
#include "server/job/reconcile.h"
#include "server/storage/cleanup.h"
#include "server/store/database.h"

namespace ballast {
namespace {

constexpr absl::Duration kTickInterval = absl::Milliseconds(200);
// After a pass of the scheduler, this many times as long is left to other work.
constexpr int kScheduleRest = 9;

constexpr absl::Duration kSweepInterval = absl::Hours(1);

// A smaller difference between the two clocks is drift.
constexpr absl::Duration kClockStep = absl::Seconds(1);

absl::StatusOr<std::string> MarkStorage(const Path& folder) {
  ObjectStore& store = StoreOf(folder);
  if (IsS3(folder)) {
    if (absl::IsNotFound(ReadStorageId(store, folder).status())) {
      RETURN_IF_ERROR(store.Write(StorageMarker(folder), RandomHex(16)));
    }
    return ReadStorageId(store, folder);
  }
  RETURN_IF_ERROR(MakeFolders(folder));
  if (!Exists(StorageMarker(folder)))
    RETURN_IF_ERROR(PublishFile(StorageMarker(folder), RandomHex(16)));
  RETURN_IF_ERROR(MakeFolder(CacheFolder(folder), ModeOfFoldersIn(folder)));
  return ReadStorageId(store, folder);
}

// At the first start on a storage folder, whether it is new or has moved.
absl::Status FollowJobs(Cluster& cluster, absl::Time now) {
  const Path& storage = cluster.storage().folder;
  if (!cluster.store().SetStorageFolder(storage)) return absl::OkStatus();
  Restrict(CacheFolder(storage), ModeOfFoldersIn(storage));
  for (const std::string& id : cluster.store().JobIds()) {
    const v1::JobRecord record = cluster.store().FindJob(id).value_or(v1::JobRecord());
    const Path folder = FindJobFolder(record, storage);
    Restrict(folder, ModeOfFoldersIn(folder.parent_path()));
    if (folder == record.job().folder()) continue;
    RETURN_IF_ERROR(cluster
                        .Change(id, now,
                                [&](JobEdit& edit) {
                                  MoveFolder(edit, folder);
                                  return absl::OkStatus();
                                })
                        .status());
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Core>> Core::Open(const Path& database, ClusterOptions options) {
  RETURN_IF_ERROR(CheckIsLocal(database));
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
  RETURN_IF_ERROR(core->readers_.Open());
  // Before its thread, so that nothing is scheduled first.
  std::vector<Work> first = {{.change = FollowJobs, .done = {}, .status = {}}};
  core->Transact(first);
  RETURN_IF_ERROR(first.front().status);
  core->thread_ = std::thread(&Core::Run, core.get());
  return core;
}

Core::Core(File lock, const Path& database, Store writer, ClusterOptions options)
    : lock_(std::move(lock)),
      database_(database),
      storage_(options.storage.folder),
      uploads_(storage_, options.uploads),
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
  if (thread_.joinable()) thread_.join();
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
                              std::clamp(due - SteadyNow(), absl::ZeroDuration(), kTickInterval)),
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
  const absl::Time steady = SteadyNow();
  if (const absl::Duration step = now - steady - clock_offset_;
      absl::AbsDuration(step) > kClockStep) {
    cluster_.ShiftDeadlines(step);
  }
  clock_offset_ = now - steady;
  const bool tick = steady >= next_tick_;
  if (tick) next_tick_ = steady + kTickInterval;
  try {
    SQLite::Transaction transaction(writer_.database());
    if (std::exchange(stale_, true)) cluster_.Load(now);
    for (Work& work : batch) work.status = work.change(cluster_, now);
    if (tick) KeepTime(now);
    if (cluster_.wants_schedule() && steady >= next_schedule_) {
      const absl::Time began = SteadyNow();
      cluster_.Schedule(now);
      next_schedule_ =
          SteadyNow() + std::min(absl::Seconds(1), kScheduleRest * (SteadyNow() - began));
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
  watchers_.DropStalled(SteadyNow());
  // Not at once: what was being uploaded as the server went down has yet to be asked for again.
  if (SteadyNow() - swept_ >= std::min(kSweepInterval, uploads_.limits().expiry)) {
    swept_ = SteadyNow();
    sweeper_.Add({""});
  }
  if (cluster_.has_unended_exports() ||
      !std::ranges::all_of(cluster_.jobs(), [](const auto& entry) {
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
    const auto node = cluster_.nodes().find(name);
    if (node == cluster_.nodes().end() || node->second.session != subscription->second.session) {
      feeds_.extract(subscription)
          .mapped()
          .feed->Close(absl::AbortedError("The node was taken for lost."));
      continue;
    }
    v1::ServerMessage message;
    message.set_acknowledged(node->second.record.applied_sequence());
    if (effects.nodes_with_new_orders.contains(name))
      *message.mutable_orders() = cluster_.OrdersFor(name);
    subscription->second.feed->Push(std::move(message));
  }
  watchers_.Wake(effects.changed_jobs);
  metrics_.Observe(effects);
  searcher_.Add(effects.unsearched_jobs);
  cleaner_.Add(effects.untidy_jobs);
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

std::optional<JobView> Core::View(const std::string& id) {
  std::optional<JobView> view;
  Read([&](Store& store) {
    if (auto record = store.FindJob(id)) view = {*std::move(record), store.ListCheckpoints(id)};
    return absl::OkStatus();
  }).IgnoreError();
  return view;
}

Core::Change Core::SearchFolder(const std::string& id) {
  std::optional<Findings> findings;
  if (const std::optional<JobView> view = View(id); view && !view->record.has_running()) {
    findings = Search(*view, storage_, [&] {
      return VersionOf(View(id).value_or(JobView()).record) == VersionOf(view->record);
    });
  }
  return [id, findings = std::move(findings)](Cluster& cluster, absl::Time now) {
    if (findings) cluster.Reconcile(id, *findings, now);
    return absl::OkStatus();
  };
}

void Core::Sweep() {
  if (const absl::Status swept = uploads_.Sweep(); !swept.ok()) {
    Log("Cannot clean up uploads: ", swept.message());
  }
}

absl::Status Core::DeleteFolder(const std::string& id, const Path& folder) {
  bool is_lent = false;
  RETURN_IF_ERROR(Write([&](Cluster& cluster, absl::Time /*now*/) {
    is_lent = std::ranges::count(cluster.store().LoansOf(id), id, &Loan::lender) > 0;
    if (is_lent) cluster.store().DeferDeletion(id, folder);
    return absl::OkStatus();
  }));
  if (is_lent) return absl::OkStatus();
  absl::Status deleted = StoreOf(folder).Delete(folder);
  deleted.Update(uploads_.Release(id));
  return deleted.ok() ? deleted
                      : absl::InternalError(absl::StrCat("Cannot delete ", deleted.message(), "."));
}

absl::StatusOr<std::set<std::string>> Core::SettleLoans(const std::string& id) {
  std::vector<Loan> loans;
  std::optional<std::string> deferred;
  std::optional<v1::JobRecord> record;
  RETURN_IF_ERROR(Read([&](Store& store) {
    loans = store.LoansOf(id);
    deferred = store.DeferredDeletion(id);
    if (!loans.empty()) record = store.FindJob(id);
    return absl::OkStatus();
  }));
  std::set<std::string> lent;
  for (const Loan& loan : loans) {
    if (loan.lender == id) lent.insert(loan.checkpoint);
    if (loan.borrower != id || (record && record->has_origin())) continue;
    if (record && record->closed_reason().empty()) {
      // So far only the lender has kept these from the sweep of uploads.
      for (const Uploads* uploads : {&record->uploads(), &record->plan().uploads()}) {
        for (const v1::Upload& upload : *uploads)
          RETURN_IF_ERROR(uploads_.Refer(id, upload.tree()));
      }
    }
    Post(
        [loan](Cluster& cluster, absl::Time /*now*/) {
          cluster.store().DeleteLoan(loan.borrower);
          cluster.Tidy(loan.lender);
          return absl::OkStatus();
        },
        {});
  }
  if (!deferred || !lent.empty()) return lent;
  RETURN_IF_ERROR(StoreOf(*deferred).Delete(*deferred));
  RETURN_IF_ERROR(uploads_.Release(id));
  Post(
      [id](Cluster& cluster, absl::Time /*now*/) {
        cluster.store().EndDeferral(id);
        return absl::OkStatus();
      },
      {});
  return lent;
}

absl::StatusOr<std::set<std::string>> Core::SettleExports(const v1::Job& job) {
  std::vector<v1::ExportRecord> exports;
  RETURN_IF_ERROR(Read([&](Store& store) {
    exports = store.ExportsOf(job.id());
    return absl::OkStatus();
  }));
  // Jobs can make links in their folders.
  FolderStore confined(job.folder());
  ObjectStore* store = IsS3(job.folder()) ? &StoreOf(job.folder()) : &confined;
  std::set<std::string> needed;
  for (const v1::ExportRecord& record : exports) {
    if (record.has_task()) needed.insert(record.checkpoint());
    if (!record.deleted()) continue;
    const std::string& id = record.summary().id();
    if (const absl::Status gone = store->Delete(ExportFolder(job.folder(), id)); !gone.ok()) {
      Log("Cannot delete ", id, ": ", gone.message());
      continue;
    }
    Post(
        [id](Cluster& cluster, absl::Time /*now*/) {
          cluster.store().DeleteExport(id);
          return absl::OkStatus();
        },
        {});
  }
  return needed;
}

void Core::CleanUp(const std::string& id) {
  // First: a loan or an export is made before its checkpoint is discarded, so this view's are all
  // seen below.
  std::optional<JobView> view = View(id);
  const absl::StatusOr<std::set<std::string>> lent = SettleLoans(id);
  if (!lent.ok()) Log("Cannot clean up after ", id, ": ", lent.status().message());
  if (!view || !lent.ok()) return;
  absl::StatusOr<std::set<std::string>> needed = SettleExports(view->record.job());
  if (!needed.ok()) return;
  needed->insert(lent->begin(), lent->end());
  for (const std::string& path : *needed)
    google::protobuf::erase(*view->record.mutable_discarded(), path);
  std::vector<std::string> gone = CleanUpCheckpoints(view->record, view->checkpoints);
  if (gone.empty()) return;
  Post(
      [id, gone = std::move(gone)](Cluster& cluster, absl::Time now) {
        return cluster
            .Change(id, now,
                    [&](JobEdit& edit) {
                      NoteDeleted(edit, gone);
                      return absl::OkStatus();
                    })
            .status();
      },
      {});
}

}  // namespace ballast
