// Cluster: the exports that nodes make, from the request to their expiry.
#include <algorithm>

#include "common/base/units.h"
#include "common/export/export_task.h"
#include "common/job/abilities.h"
#include "common/job/environment.h"
#include "common/job/records.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/cluster/cluster.h"

namespace ballast {
namespace {

using v1::Export;

constexpr int kMostExportsOfAJob = 10;

const std::string& IdOf(const v1::ExportRecord& record) { return record.summary().id(); }

// The files are written, and then again as an archive or as GGUF.
int64_t ScratchBytes(const v1::ExportTask& task, const v1::Plan& plan) {
  if (!AbilitiesOf(task.job().spec()).exports) return 2 * BytesOf(task.checkpoint());
  if (!HasAdapter(task.job()) || !IsWholeModel(task.job(), task.options())) {
    // The weights are a third of a checkpoint, or two thirds with 8-bit moments.
    return BytesOf(task.checkpoint());
  }
  int64_t base = 0;
  for (const v1::FileRecord& file : plan.model().files()) base += file.bytes();
  // A 16-bit base may be merged in fp32.
  return (task.options().dtype().ends_with("16") ? 2 : 4) * base;
}

}  // namespace

absl::StatusOr<Export> Cluster::CreateExport(const std::string& job,
                                             const v1::ExportOptions& options,
                                             const std::function<std::string()>& new_id,
                                             absl::Time now) {
  const v1::JobRecord* source = Find(job);
  if (source == nullptr) return NoSuchJob(job);
  if (!source->closed_reason().empty())
    return absl::FailedPreconditionError(absl::StrCat("The files of ", job, " are gone."));
  std::vector<v1::Checkpoint> checkpoints;
  for (StoredCheckpoint& stored : store_.ListCheckpoints(job))
    checkpoints.push_back(std::move(stored.checkpoint));
  v1::ExportRecord record;
  v1::ExportTask& task = *record.mutable_task();
  ASSIGN_OR_RETURN(task, PlanExport(source->job(), std::move(checkpoints), options, [&](int step) {
                     const std::vector<v1::Evaluation> next = store_.ListEvaluations(job, step, 1);
                     return !next.empty() && next[0].step() == step ? std::optional(next[0])
                                                                    : std::nullopt;
                   }));
  record.set_checkpoint(task.checkpoint().path());
  int count = 0;
  for (const v1::ExportRecord& other : exports_) {
    const Export& earlier = other.summary();
    if (earlier.job_id() != job) continue;
    ++count;
    // A command's lasting folder may have changed since.
    const bool is_current = other.has_task() || (earlier.state() == Export::SUCCEEDED &&
                                                 AbilitiesOf(task.job().spec()).exports);
    if (is_current && other.checkpoint() == record.checkpoint() &&
        google::protobuf::util::MessageDifferencer::Equals(earlier.options(), task.options())) {
      return earlier;
    }
  }
  if (count >= kMostExportsOfAJob) {
    return absl::ResourceExhaustedError(absl::StrCat(job, " has ", kMostExportsOfAJob,
                                                     " exports, which is the limit. Delete one."));
  }
  task.set_id(new_id());
  while (store_.FindExport(task.id())) task.set_id(new_id());
  task.set_scratch_bytes(ScratchBytes(task, source->plan()));
  Environment environment = FromProto(source->environment());
  std::erase_if(environment, [](const auto& entry) { return !IsHubSetting(entry.first); });
  *task.mutable_environment() = ToProto(environment);
  Export& summary = *record.mutable_summary();
  summary.set_id(task.id());
  summary.set_job_id(job);
  *summary.mutable_options() = task.options();
  summary.set_state(Export::QUEUED);
  *summary.mutable_create_time() = ToProto(now);
  store_.PutExport(record);
  wants_schedule_ = true;
  return exports_.emplace_back(std::move(record)).summary();
}

void Cluster::DeleteExport(const std::string& id) {
  const auto record = std::ranges::find(exports_, id, IdOf);
  if (record == exports_.end()) return;
  if (record->summary().state() == Export::RUNNING)
    effects_.nodes_with_new_orders.insert(record->summary().node());
  record->set_deleted(true);
  record->clear_task();
  store_.PutExport(*record);
  Tidy(record->summary().job_id());
  exports_.erase(record);
}

bool Cluster::has_unended_exports() const {
  return std::ranges::any_of(exports_, &v1::ExportRecord::has_task);
}

void Cluster::AdvanceExports(absl::Time now) {
  std::vector<std::string> expired;
  for (v1::ExportRecord& record : exports_) {
    Export& summary = *record.mutable_summary();
    if (summary.has_expire_time() && now >= FromProto(summary.expire_time()))
      expired.push_back(summary.id());
    if (summary.state() == Export::RUNNING) {
      // An agent that is restarted in time makes it anew by itself.
      const auto node = nodes_.find(summary.node());
      if (node != nodes_.end() && !node->second.record.leaving() &&
          !node->second.record.outdated() && node->second.last_heard != absl::InfiniteFuture()) {
        continue;
      }
      effects_.nodes_with_new_orders.insert(summary.node());
      summary.set_state(Export::QUEUED);
      summary.clear_node();
    }
    if (summary.state() == Export::QUEUED) PlaceExport(record);
  }
  for (const std::string& id : expired) DeleteExport(id);
}

void Cluster::PlaceExport(v1::ExportRecord& record) {
  Export& summary = *record.mutable_summary();
  const v1::Job job = store_.FindJob(summary.job_id()).value_or(v1::JobRecord()).job();
  const bool runs_code = job.spec().model().trust_remote_code();
  const auto trained_it = [&](const std::string& node) {
    return !job.attempts().empty() &&
           std::ranges::any_of(job.attempts().rbegin()->ranks(),
                               [&](const auto& rank) { return rank.node() == node; });
  };
  // A node that trained it sees its base model. Failing that, one that sees the storage may.
  std::set<std::tuple<bool, bool, bool, std::string>> choices;
  for (const auto& [name, node] : nodes_) {
    if (StateOf(node) == v1::Node::READY && (!runs_code || node.record.node().allows_commands()))
      choices.emplace(!trained_it(name), IsRemote(name), ExportOn(name) != nullptr, name);
  }
  std::string reason;
  if (choices.empty()) {
    reason = runs_code ? "Waiting for a node that allows commands." : "Waiting for a node.";
  } else if (const std::string& node = std::get<std::string>(*choices.begin());
             ExportOn(node) != nullptr) {
    reason = absl::StrCat("Waiting for another export on ", node, ".");
  } else {
    summary.set_state(Export::RUNNING);
    summary.set_node(node);
    record.mutable_task()->set_number(record.task().number() + 1);
    effects_.nodes_with_new_orders.insert(node);
  }
  if (summary.state() == Export::QUEUED && summary.state_reason() == reason) return;
  summary.set_state_reason(reason);
  store_.PutExport(record);
}

void Cluster::EndExport(const std::string& node, const v1::ExportResult& result, absl::Time now) {
  const auto record = std::ranges::find(exports_, result.id(), IdOf);
  if (record == exports_.end()) return;
  Export& summary = *record->mutable_summary();
  if (summary.state() != Export::RUNNING || summary.node() != node ||
      record->task().number() != result.number()) {
    return;
  }
  summary.set_state(result.files().empty() ? Export::FAILED : Export::SUCCEEDED);
  summary.set_state_reason(result.message());
  *summary.mutable_files() = result.files();
  *summary.mutable_expire_time() = ToProto(now + kExportExpiry);
  record->clear_task();
  store_.PutExport(*record);
  // Its checkpoint may have been kept only for it.
  Tidy(summary.job_id());
  effects_.nodes_with_new_orders.insert(node);
  wants_schedule_ = true;
}

const v1::ExportTask* Cluster::ExportOn(const std::string& node) const {
  const auto found = std::ranges::find_if(exports_, [&](const v1::ExportRecord& each) {
    return each.summary().state() == Export::RUNNING && each.summary().node() == node;
  });
  return found == exports_.end() ? nullptr : &found->task();
}

}  // namespace ballast
