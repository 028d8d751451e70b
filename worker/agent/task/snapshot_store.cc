#include "worker/agent/task/snapshot_store.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/shared_memory.h"

namespace ballast {

absl::Status SnapshotStore::Prepare(const v1::Assignment& attempt, int ranks) {
  const std::string& job = attempt.job_id();
  if (!attempt.spec().checkpoint().snapshots() || attempt.layout().snapshots_off()) {
    jobs_.erase(job);
    return absl::OkStatus();
  }
  if (const auto kept = jobs_.find(job); kept != jobs_.end() && attempt.has_snapshot()) {
    for (const Slots& slots : kept->second) {
      for (const Fd& slot : slots.pair) {
        const SnapshotSlot held(slot.get());
        if (!held.Holds(attempt.snapshot())) RETURN_IF_ERROR(held.Unseal());
      }
    }
    return absl::OkStatus();
  }

  jobs_.erase(job);
  const int64_t planned = attempt.plan().checkpoint_bytes();
  const int64_t bytes =
      planned == 0 ? 0 : SnapshotBytesPerRank(planned, attempt.spec().resources().ranks());
  RETURN_IF_ERROR(CheckRoom(attempt, ranks * bytes));
  // Empty: each rank takes as much as its own shard needs.
  std::vector<Slots> by_rank(ranks);
  for (Slots& slots : by_rank) {
    slots.bytes = bytes;
    for (Fd& slot : slots.pair) {
      ASSIGN_OR_RETURN(slot, MakeSharedMemory("ballast-snapshot", 0));
    }
  }
  jobs_[job] = std::move(by_rank);
  return absl::OkStatus();
}

absl::Status SnapshotStore::Resize(const v1::Assignment& attempt, int rank, int64_t bytes) {
  constexpr int64_t kMostBytes = int64_t{1} << 60;
  const auto found = jobs_.find(attempt.job_id());
  if (found == jobs_.end()) return absl::FailedPreconditionError("the job has no slots");
  int64_t& held = found->second.at(rank).bytes;
  held = 0;
  const int64_t wanted = 2 * std::clamp<int64_t>(bytes, 0, kMostBytes);
  RETURN_IF_ERROR(CheckRoom(attempt, wanted));
  held = wanted;
  return absl::OkStatus();
}

absl::Status SnapshotStore::CheckRoom(const v1::Assignment& attempt, int64_t bytes) const {
  int64_t free = attempt.layout().device() == "cuda" ? budget_.on_gpus : budget_.on_cpus;
  for (const auto& [job, by_rank] : jobs_) {
    for (const Slots& slots : by_rank) free -= slots.bytes;
  }
  free = std::max<int64_t>(free, 0);
  if (bytes <= free) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("they need ", FormatBytes(bytes), ", and ",
                                                   FormatBytes(free),
                                                   " of the agent's --snapshot-memory is free"));
}

std::vector<int> SnapshotStore::SlotsOf(const std::string& job, int rank) const {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return {};
  const auto& [first, second] = found->second.at(rank).pair;
  return {first.get(), second.get()};
}

std::vector<v1::Snapshot> SnapshotStore::Shared(const std::string& job) const {
  std::vector<v1::Snapshot> shared;
  for (const int slot : SlotsOf(job, 0)) {
    const std::optional<v1::Snapshot> held = SnapshotSlot(slot).Read();
    if (held && !Find(job, *held).empty()) shared.push_back(*held);
  }
  return shared;
}

std::vector<int> SnapshotStore::Find(const std::string& job, const v1::Snapshot& snapshot) const {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return {};
  std::vector<int> slots;
  for (const auto& [bytes, pair] : found->second) {
    const auto* slot = std::ranges::find_if(
        pair, [&](const Fd& each) { return SnapshotSlot(each.get()).Holds(snapshot); });
    if (slot == pair.end()) return {};
    slots.push_back(slot->get());
  }
  return slots;
}

void SnapshotStore::KeepOnly(const std::set<std::string>& jobs) {
  std::erase_if(jobs_, [&](const auto& entry) { return !jobs.contains(entry.first); });
}

}  // namespace ballast
