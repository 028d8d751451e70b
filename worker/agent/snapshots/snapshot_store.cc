#include "worker/agent/snapshots/snapshot_store.h"

#include <unistd.h>

#include <algorithm>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/shared_memory.h"

namespace ballast {
namespace {

constexpr int64_t kMostBytes = int64_t{1} << 60;

absl::StatusOr<SnapshotStore::Memory> NewMemory() {
  ASSIGN_OR_RETURN(Fd memory, MakeSharedMemory("ballast-snapshot", 0));
  return std::make_shared<const Fd>(std::move(memory));
}

absl::Status NoRoom(int64_t bytes, int64_t free) {
  return absl::ResourceExhaustedError(absl::StrCat("they need ", FormatBytes(bytes), ", and ",
                                                   FormatBytes(std::max<int64_t>(free, 0)),
                                                   " of the agent's --snapshot-memory is free"));
}

}  // namespace

std::vector<std::pair<int, SnapshotStore::Memory>> SnapshotStore::Job::All() const {
  std::vector<std::pair<int, Memory>> all(set_aside.begin(), set_aside.end());
  for (int rank = first_rank; const Slots& slots : own) {
    for (const Memory& slot : slots.pair) all.emplace_back(rank, slot);
    ++rank;
  }
  for (const auto& [place, copy] : copies) all.emplace_back(place.first, copy.memory);
  return all;
}

bool SnapshotStore::empty() const {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty();
}

absl::Status SnapshotStore::Prepare(const v1::Assignment& attempt, int ranks, int first_rank,
                                    bool scattered) {
  const std::scoped_lock lock(mutex_);
  const std::string& id = attempt.job_id();
  const bool wanted = attempt.spec().checkpoint().snapshots() && !attempt.layout().snapshots_off();
  const auto before = jobs_.find(id);
  if (wanted && before != jobs_.end() && attempt.has_snapshot() && !scattered) {
    before->second.relayed.clear();
    for (const auto& [shard, memory] : before->second.All()) {
      const SnapshotSlot held(memory->get());
      if (!held.Holds(attempt.snapshot())) RETURN_IF_ERROR(held.Unseal());
    }
    return absl::OkStatus();
  }

  Job job{.first_rank = first_rank};
  if (before != jobs_.end() && scattered) {
    for (const auto& [shard, memory] : before->second.All()) {
      if (SnapshotSlot(memory->get()).Holds(attempt.snapshot())) job.set_aside[shard] = memory;
    }
  }
  jobs_.erase(id);
  if (!job.set_aside.empty()) jobs_[id] = job;
  if (!wanted) return absl::OkStatus();
  const int64_t planned = attempt.plan().checkpoint_bytes();
  const int64_t bytes =
      planned == 0 ? 0 : SnapshotBytesPerRank(planned, attempt.spec().resources().ranks());
  RETURN_IF_ERROR(MakeRoom(attempt, ranks * bytes));
  // Empty: each rank takes as much as its own shard needs.
  job.own.resize(ranks);
  for (Slots& slots : job.own) {
    slots.bytes = bytes;
    for (Memory& slot : slots.pair) {
      ASSIGN_OR_RETURN(slot, NewMemory());
    }
  }
  jobs_[id] = std::move(job);
  return absl::OkStatus();
}

void SnapshotStore::DropSetAside(const std::string& job) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = jobs_.find(job); found != jobs_.end()) found->second.set_aside.clear();
}

absl::Status SnapshotStore::Resize(const v1::Assignment& attempt, int rank, int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (SlotsOf(attempt.job_id(), rank).empty())
    return absl::FailedPreconditionError("the job has no slots");
  int64_t& held = jobs_.at(attempt.job_id()).own.at(rank).bytes;
  held = 0;
  const int64_t wanted = 2 * std::clamp<int64_t>(bytes, 0, kMostBytes);
  RETURN_IF_ERROR(MakeRoom(attempt, wanted));
  held = wanted;
  return absl::OkStatus();
}

int64_t SnapshotStore::FreeBytes(bool on_gpus, bool after_copies) const {
  int64_t free = on_gpus ? budget_.on_gpus : budget_.on_cpus;
  for (const auto& [id, job] : jobs_) {
    for (const Slots& slots : job.own) free -= slots.bytes;
    for (const auto& [place, copy] : job.copies) free -= after_copies ? copy.bytes : 0;
  }
  return free;
}

absl::Status SnapshotStore::MakeRoom(const v1::Assignment& attempt, int64_t bytes) {
  const bool on_gpus = attempt.layout().device() == "cuda";
  const int64_t free = FreeBytes(on_gpus, /*after_copies=*/false);
  if (bytes > std::max<int64_t>(free, 0)) return NoRoom(bytes, free);
  for (auto& [id, job] : jobs_) {
    if (bytes > 0 && bytes > FreeBytes(on_gpus, /*after_copies=*/true)) job.copies.clear();
  }
  return absl::OkStatus();
}

std::vector<int> SnapshotStore::SlotsOf(const std::string& job, int rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = jobs_.find(job);
  if (found == jobs_.end() || found->second.own.empty()) return {};
  const auto& [first, second] = found->second.own.at(rank).pair;
  return {first->get(), second->get()};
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
  const std::scoped_lock lock(mutex_);
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return {};
  std::vector<int> slots;
  for (const auto& [bytes, pair] : found->second.own) {
    const auto* slot = std::ranges::find_if(
        pair, [&](const Memory& each) { return SnapshotSlot(each->get()).Holds(snapshot); });
    if (slot == pair.end()) return {};
    slots.push_back((*slot)->get());
  }
  return slots;
}

SnapshotStore::Memory SnapshotStore::FindShard(const std::string& job, const v1::Snapshot& snapshot,
                                               int shard) const {
  const std::scoped_lock lock(mutex_);
  if (!jobs_.contains(job)) return nullptr;
  for (const auto& [each, memory] : jobs_.at(job).All()) {
    if (each == shard && SnapshotSlot(memory->get()).Holds(snapshot)) return memory;
  }
  return nullptr;
}

void SnapshotStore::Describe(const std::string& job, v1::Report::Ended& ended) const {
  const std::scoped_lock lock(mutex_);
  if (!jobs_.contains(job)) return;
  auto& all = *ended.mutable_held();
  for (const auto& [shard, memory] : jobs_.at(job).All()) {
    const std::optional<v1::Snapshot> snapshot = SnapshotSlot(memory->get()).Read();
    if (!snapshot) continue;
    const auto known = std::ranges::find_if(all, [&](const v1::HeldSnapshot& each) {
      return IsSameSnapshot(each.snapshot(), *snapshot);
    });
    v1::HeldSnapshot& held = known == all.end() ? *all.Add() : *known;
    *held.mutable_snapshot() = *snapshot;
    held.add_shards(shard);
  }
  ended.mutable_relayed()->Assign(jobs_.at(job).relayed.begin(), jobs_.at(job).relayed.end());
}

absl::StatusOr<SnapshotStore::Memory> SnapshotStore::BeginCopy(const std::string& job,
                                                               const v1::PeerRequest::Copy& copy) {
  const std::scoped_lock lock(mutex_);
  const auto found = jobs_.find(job);
  if (found == jobs_.end()) return absl::ResourceExhaustedError("it has no slots for the job");
  if (copy.shard() == 0) found->second.relayed.assign(copy.relayed().begin(), copy.relayed().end());
  auto& copies = found->second.copies;
  const std::pair place(copy.shard(), copy.slot() % 2);
  Memory memory = copies[place].memory;
  if (memory && SnapshotSlot(memory->get()).Holds(copy.snapshot())) return nullptr;
  copies.erase(place);
  const int64_t bytes =
      SnapshotSlot::kRecordBytes + std::clamp<int64_t>(copy.bytes(), 0, kMostBytes);
  const int64_t free = FreeBytes(copy.on_gpus(), /*after_copies=*/true);
  if (bytes > free) return NoRoom(bytes, free);
  // A connection that has stalled may still be reading or writing the old one.
  if (!memory || memory.use_count() > 1) {
    ASSIGN_OR_RETURN(memory, NewMemory());
  }
  RETURN_IF_ERROR(SnapshotSlot(memory->get()).Unseal());
  if (ftruncate(memory->get(), bytes) != 0) return Errno("shared memory");
  copies[place] = {.bytes = bytes, .memory = memory};
  return memory;
}

bool SnapshotStore::IsReceiving(const std::string& job) const {
  const std::scoped_lock lock(mutex_);
  return jobs_.contains(job) && std::ranges::any_of(jobs_.at(job).copies, [](const auto& entry) {
           return entry.second.memory.use_count() > 1;
         });
}

void SnapshotStore::KeepOnly(const std::set<std::string>& jobs) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(jobs_, [&](const auto& entry) { return !jobs.contains(entry.first); });
}

}  // namespace ballast
