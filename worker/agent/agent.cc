#include "worker/agent/agent.h"

#include <poll.h>

#include <algorithm>
#include <set>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/job/abilities.h"
#include "common/remote/inputs.h"
#include "common/storage/folder_store.h"
#include "worker/agent/command/command_group.h"
#include "worker/agent/trainer/trainer_group.h"

namespace ballast {
namespace {

// How long a leaving agent waits for the server to take its last reports.
constexpr absl::Duration kFarewell = absl::Seconds(10);
// Of its notice.
constexpr double kWarningShare = 0.8;

std::string Describe(const v1::Task& task) {
  if (task.has_train()) return absl::StrCat("attempt ", task.train().attempt());
  return task.has_prepare() ? "preparation" : "rescue";
}

std::unique_ptr<Group> GroupFor(const v1::Task& task, const NodeResources& node) {
  if (AbilitiesOf(task.train().spec()).runs_user_code ||
      AbilitiesOf(task.prepare().spec()).runs_user_code) {
    return std::make_unique<CommandGroup>(task, node);
  }
  return std::make_unique<TrainerGroup>(task, node);
}

}  // namespace

absl::Status Agent::Run(const Signals& signals) {
  absl::Time give_up = absl::InfiniteFuture();
  while (true) {
    AwaitWork(signals, give_up);
    while (const int signal = signals.Wait(absl::ZeroDuration())) {
      if (signal != SIGCHLD) Leave();
    }
    node_.background.Clear();
    const std::optional<v1::Orders> orders = node_.link.TakeOrders();
    if (orders) {
      orders_ = *orders;
      AnswerProbes();
    }
    RETURN_IF_ERROR(node_.link.refusal());
    const absl::Time now = SteadyNow();
    for (auto& [key, group] : groups_) group->Service(now);
    exporter_.Follow(orders_.has_export_task() && !leaving_ ? &orders_.export_task() : nullptr);
    node_.launcher.ReapOthers();
    Reconcile(orders.has_value());
    LookForStorage(now);
    WarnIfLate(now);

    const bool idle = !exporter_.scratch_name() && std::ranges::all_of(groups_, [](auto& entry) {
      return entry.second->ended();
    });
    if (!leaving_ || !idle) {
      give_up = absl::InfiniteFuture();
      continue;
    }
    give_up = std::max(std::min(give_up, now + kFarewell), node_.peers.last_used() + kFarewell);
    // Snapshots that are still wanted, the server will ask us to save, or another agent to send.
    const bool settled =
        node_.link.AllAcknowledged() && node_.snapshots.empty() && orders_.keep_snapshots().empty();
    if (!settled && now < give_up) continue;
    const absl::Duration took = now - leave_time_;
    Log("Left after ", FormatSpan(took),
        took > node_.notice
            ? absl::StrCat(", ", FormatSpan(took - node_.notice), " more than its notice.")
            : ".");
    return absl::OkStatus();
  }
}

void Agent::Reconcile(bool has_new_orders) {
  std::set<Key> wanted;
  std::set<std::string> with_snapshots(orders_.keep_snapshots().begin(),
                                       orders_.keep_snapshots().end());
  for (const v1::Task& task : orders_.tasks()) {
    wanted.emplace(task.job_id(), task.number());
    with_snapshots.insert(task.job_id());
  }
  node_.snapshots.KeepOnly(with_snapshots);
  node_.peers.SetSecrets({orders_.peer_secrets().begin(), orders_.peer_secrets().end()});
  std::erase_if(
      groups_, [&](auto& entry) { return entry.second->ended() && !wanted.contains(entry.first); });
  // The server has given up on these, and may have handed their slots on.
  bool strays = false;
  for (auto& [key, group] : groups_) {
    if (wanted.contains(key)) continue;
    group->Abandon();
    with_snapshots.insert(key.first);
    strays = true;
  }
  std::set<std::string> folders = std::move(with_snapshots);
  if (const std::optional<std::string> name = exporter_.scratch_name()) folders.insert(*name);
  if (ScratchSpace& scratch = node_.storage.scratch(); scratch.KeepOnly(folders)) {
    node_.background.Run([&scratch] { scratch.EmptyTrash(); });
  }

  for (const v1::Task& task : orders_.tasks()) {
    const Key key(task.job_id(), task.number());
    if (strays && !groups_.contains(key)) continue;
    const auto [entry, is_new] = groups_.try_emplace(key);
    if (is_new) entry->second = GroupFor(task, node_);
    Group& group = *entry->second;
    if (is_new && task.order() == v1::Task::RUN && (!leaving_ || task.has_rescue())) {
      Log("Starting ", task.job_id(), ": ", Describe(task), ".");
      group.Start();
    }
    group.Follow(task);
    if (task.order() == v1::Task::STOP) group.Stop();
    if (task.order() == v1::Task::KILL) group.Abort();
    // Nothing else would wake us for what these orders have changed.
    if (is_new || has_new_orders) group.Service(SteadyNow());
  }
}

void Agent::LookForStorage(absl::Time now) {
  if (!orders_.has_awaited_storage() || now < look_time_) return;
  look_time_ = now + absl::Milliseconds(500);
  const v1::Orders::Storage& storage = orders_.awaited_storage();
  if (!node_.link.AllAcknowledged() ||
      !WhyUnseen(LocalStore(), storage.folder(), storage.id()).empty())
    return;
  v1::Report report;
  report.set_storage_seen(true);
  node_.link.Send(report);
}

void Agent::AnswerProbes() {
  std::set<std::string> asked;
  for (const v1::Probe& probe : orders_.probes()) {
    asked.insert(probe.id());
    if (answered_probes_.contains(probe.id())) continue;
    // A mount that is away may not answer.
    node_.background.Run([&link = node_.link, probe] {
      v1::Report report;
      *report.mutable_probed() = probe;
      google::protobuf::erase_if(*report.mutable_probed()->mutable_inputs(), Sees);
      link.Send(std::move(report));
    });
  }
  answered_probes_ = std::move(asked);
}

// Afterwards there may be nobody left to say it.
void Agent::WarnIfLate(absl::Time now) {
  if (now < warning_time_) return;
  warning_time_ = absl::InfiniteFuture();
  const int64_t left = node_.storage.backlog;
  const int64_t sent = node_.storage.uploaded - uploaded_before_leaving_;
  const absl::Duration spent = now - leave_time_;
  std::string outlook = "its ranks have not finished saving";
  if (left > 0 && sent > 0) {
    const absl::Duration late =
        (spent * (static_cast<double>(left + sent) / static_cast<double>(sent))) - node_.notice;
    if (late <= absl::ZeroDuration()) return;
    outlook = absl::StrCat(FormatBytes(left), " is still to upload, which at this pace is ",
                           FormatSpan(late), " too much");
  } else if (left > 0 || sent > 0) {
    outlook = "the upload is making no progress";
  }
  v1::Report report;
  report.set_late(absl::StrCat(name_, " is about to run out of its notice of ",
                               FormatSpan(node_.notice), ": ", outlook, "."));
  Log(report.late());
  for (const auto& [job, secret] : orders_.peer_secrets()) {
    report.set_job_id(job);
    node_.link.Send(report);
  }
}

void Agent::Leave() {
  const bool again = std::exchange(leaving_, true);
  if (!again) {
    leave_time_ = SteadyNow();
    warning_time_ = leave_time_ + (kWarningShare * node_.notice);
    uploaded_before_leaving_ = node_.storage.uploaded;
  }
  Log(again ? "Killing all jobs." : "Saving all jobs, then leaving.");
  node_.link.AnnounceLeaving();
  for (auto& [key, group] : groups_) again ? group->Abandon() : group->Stop();
}

void Agent::AwaitWork(const Signals& signals, absl::Time deadline) const {
  std::vector<pollfd> watched;
  const auto watch = [&](int fd) { watched.push_back({.fd = fd, .events = POLLIN, .revents = 0}); };
  watch(signals.fd());
  watch(node_.link.fd());
  watch(node_.background.fd());
  deadline = std::min(deadline, warning_time_);
  if (orders_.has_awaited_storage()) deadline = std::min(deadline, look_time_);
  for (const auto& [key, group] : groups_) {
    if (group->ended()) continue;
    std::ranges::for_each(group->descriptors(), watch);
    deadline = std::min(deadline, SteadyNow() + Watchdog::kPeriod);
  }
  const timespec limit =
      absl::ToTimespec(std::clamp(deadline - SteadyNow(), absl::ZeroDuration(), absl::Hours(1)));
  ppoll(watched.data(), watched.size(), &limit, nullptr);
}

}  // namespace ballast
