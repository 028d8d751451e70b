#include "worker/agent/agent.h"

#include <poll.h>

#include <algorithm>
#include <set>

#include "common/base/log.h"
#include "common/base/units.h"
#include "common/job/abilities.h"
#include "worker/agent/command/command_group.h"
#include "worker/agent/trainer/trainer_group.h"

namespace ballast {
namespace {

// How long a leaving agent waits for the server to take its last reports.
constexpr absl::Duration kFarewell = absl::Seconds(10);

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
    if (std::optional<v1::Orders> orders = node_.link.TakeOrders()) orders_ = *std::move(orders);
    RETURN_IF_ERROR(node_.link.refusal());
    const absl::Time now = SteadyNow();
    for (auto& [key, group] : groups_) group->Service(now);
    node_.launcher.ReapOthers();
    Reconcile();
    LookForStorage(now);

    const bool idle =
        std::ranges::all_of(groups_, [](auto& entry) { return entry.second->ended(); });
    if (!leaving_ || !idle) {
      give_up = absl::InfiniteFuture();
      continue;
    }
    give_up = std::min(give_up, now + kFarewell);
    // Snapshots that are still wanted, the server will ask us to save.
    const bool settled = node_.link.AllAcknowledged() && node_.snapshots.empty();
    if (settled || now >= give_up) return absl::OkStatus();
  }
}

void Agent::Reconcile() {
  std::set<Key> wanted;
  std::set<std::string> with_snapshots(orders_.keep_snapshots().begin(),
                                       orders_.keep_snapshots().end());
  for (const v1::Task& task : orders_.tasks()) {
    wanted.emplace(task.job_id(), task.number());
    with_snapshots.insert(task.job_id());
  }
  node_.snapshots.KeepOnly(with_snapshots);
  std::erase_if(
      groups_, [&](auto& entry) { return entry.second->ended() && !wanted.contains(entry.first); });
  // The server has given up on these, and may have handed their slots on.
  bool strays = false;
  for (auto& [key, group] : groups_) {
    if (wanted.contains(key)) continue;
    group->Kill();
    strays = true;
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
    if (task.order() == v1::Task::KILL) group.Kill();
    if (is_new) group.Service(SteadyNow());  // If nothing started, nothing would wake us for it.
  }
}

void Agent::LookForStorage(absl::Time now) {
  if (!orders_.has_awaited_storage() || now < look_time_) return;
  look_time_ = now + absl::Milliseconds(500);
  const v1::Orders::Storage& storage = orders_.awaited_storage();
  if (!node_.link.AllAcknowledged() || !WhyUnseen(storage.folder(), storage.id()).empty()) return;
  v1::Report report;
  report.set_storage_seen(true);
  node_.link.Send(report);
}

void Agent::Leave() {
  const bool again = std::exchange(leaving_, true);
  Log(again ? "Killing all jobs." : "Saving all jobs, then leaving.");
  node_.link.AnnounceLeaving();
  for (auto& [key, group] : groups_) again ? group->Kill() : group->Stop();
}

void Agent::AwaitWork(const Signals& signals, absl::Time deadline) const {
  std::vector<pollfd> watched;
  const auto watch = [&](int fd) { watched.push_back({.fd = fd, .events = POLLIN, .revents = 0}); };
  watch(signals.fd());
  watch(node_.link.fd());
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
