#include "worker/agent/task/snapshot_store.h"

#include <algorithm>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/shared_memory.h"

namespace ballast {
namespace {

bool Holds(const Fd& slot, const v1::Snapshot& snapshot) {
  const std::optional<v1::Snapshot> held = SnapshotSlot(slot.get()).Read();
  return held && IsSameSnapshot(*held, snapshot);
}

}  // namespace

absl::Status SnapshotStore::Prepare(const v1::Assignment& attempt, int ranks) {
  const std::string& job = attempt.job_id();
  if (!attempt.spec().checkpoint().snapshots() || attempt.layout().snapshots_off()) {
    jobs_.erase(job);
    return absl::OkStatus();
  }
  const int64_t bytes = ranks * SnapshotBytesPerRank(attempt.plan().checkpoint_bytes(),
                                                     attempt.spec().resources().ranks());
  if (const auto kept = jobs_.find(job); kept != jobs_.end() && attempt.has_snapshot()) {
    for (const auto& pair : kept->second.by_rank) {
      for (const Fd& slot : pair) {
        if (!Holds(slot, attempt.snapshot())) RETURN_IF_ERROR(SnapshotSlot(slot.get()).Unseal());
      }
    }
    return absl::OkStatus();
  }

  jobs_.erase(job);
  int64_t free = attempt.layout().device() == "cuda" ? budget_.on_gpus : budget_.on_cpus;
  for (const auto& [other, slots] : jobs_) free -= slots.bytes;
  if (bytes > free) {
    return absl::ResourceExhaustedError(absl::StrCat("they need ", FormatBytes(bytes), ", and ",
                                                     FormatBytes(std::max<int64_t>(free, 0)),
                                                     " of the agent's --snapshot-memory is free"));
  }
  // Empty: each rank takes as much as its own shard needs.
  Slots slots{.bytes = bytes, .by_rank = std::vector<std::array<Fd, 2>>(ranks)};
  for (auto& pair : slots.by_rank) {
    for (Fd& slot : pair) {
      ASSIGN_OR_RETURN(slot, MakeSharedMemory("ballast-snapshot", 0));
    }
  }
  jobs_[job] = std::move(slots);
  return absl::OkStatus();
}

std::vector<int> SnapshotStore::SlotsOf(const std::string& job, int rank) const {
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return {};
  const auto& [first, second] = found->second.by_rank.at(rank);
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
  for (const auto& pair : found->second.by_rank) {
    const auto* slot =
        std::ranges::find_if(pair, [&](const Fd& each) { return Holds(each, snapshot); });
    if (slot == pair.end()) return {};
    slots.push_back(slot->get());
  }
  return slots;
}

void SnapshotStore::KeepOnly(const std::set<std::string>& jobs) {
  std::erase_if(jobs_, [&](const auto& entry) { return !jobs.contains(entry.first); });
}

}  // namespace ballast
