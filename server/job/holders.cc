#include "server/job/holders.h"

#include <algorithm>
#include <set>

#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "server/job/checkpoints.h"
#include "server/job/tasks.h"

namespace ballast {
namespace {

// In the order in which they reported.
std::vector<std::string> NodesWith(const v1::JobRecord& record, const v1::Snapshot& snapshot,
                                   int shard) {
  std::vector<std::string> nodes;
  for (const v1::HeldSnapshot& held : record.holders()) {
    if (IsSameSnapshot(held.snapshot(), snapshot) && std::ranges::count(held.shards(), shard) > 0) {
      nodes.push_back(held.node());
    }
  }
  return nodes;
}

}  // namespace

int ShardsOf(const v1::JobRecord& record, const v1::Snapshot& snapshot) {
  const bool known = snapshot.attempt() >= 1 && snapshot.attempt() <= record.job().attempts_size();
  return known ? record.job().attempts(snapshot.attempt() - 1).ranks_size() : 0;
}

bool IsWhollyHeld(const v1::JobRecord& record, const v1::Snapshot& snapshot) {
  std::vector<bool> found(ShardsOf(record, snapshot));
  for (const v1::HeldSnapshot& held : record.holders()) {
    if (!IsSameSnapshot(held.snapshot(), snapshot)) continue;
    for (const int shard : held.shards()) {
      if (shard >= 0 && shard < std::ssize(found)) found[shard] = true;
    }
  }
  return !found.empty() && std::ranges::count(found, false) == 0;
}

bool HoldsSnapshot(const v1::JobRecord& record, const std::string& node) {
  if (std::ranges::count(record.holders(), node, &v1::HeldSnapshot::node) > 0) return true;
  return record.has_snapshot() && !record.snapshot_scattered() &&
         std::ranges::count(record.job().attempts().rbegin()->ranks(), node,
                            &v1::Attempt::Rank::node) > 0;
}

Spread SaversOf(const v1::JobRecord& record) {
  if (!record.snapshot_scattered()) return LastSpread(record);
  Spread spread;
  std::set<std::string> used;
  for (int shard = 0; shard < ShardsOf(record, record.snapshot()); ++shard) {
    // A node saves one run of shards, and fetches any that it lacks.
    const std::vector<std::string> nodes = NodesWith(record, record.snapshot(), shard);
    const auto unused =
        std::ranges::find_if(nodes, [&](const auto& each) { return !used.contains(each); });
    if (unused != nodes.end() &&
        (spread.empty() || std::ranges::count(nodes, spread.back().first) == 0)) {
      used.insert(spread.emplace_back(*unused, 0).first);
    }
    ++spread.back().second;
  }
  return spread;
}

void NoteHeld(JobEdit& edit, const std::string& node,
              const google::protobuf::RepeatedPtrField<v1::HeldSnapshot>& held) {
  google::protobuf::erase_if(*edit.record.mutable_holders(),
                             [&](const v1::HeldSnapshot& each) { return each.node() == node; });
  for (const v1::HeldSnapshot& each : held) (*edit.record.add_holders() = each).set_node(node);
}

void KeepHoldersOf(JobEdit& edit, const v1::Snapshot* snapshot) {
  google::protobuf::erase_if(*edit.record.mutable_holders(), [&](const v1::HeldSnapshot& each) {
    edit.effects.nodes_with_new_orders.insert(each.node());
    return snapshot == nullptr || !IsSameSnapshot(each.snapshot(), *snapshot);
  });
}

void DropSnapshot(JobEdit& edit) {
  if (!edit.record.has_snapshot()) return;
  for (const auto& [node, ranks] : LastSpread(edit.record))
    edit.effects.nodes_with_new_orders.insert(node);
  KeepHoldersOf(edit, nullptr);
  edit.record.clear_snapshot();
  edit.record.clear_snapshot_scattered();
}

void NoteSnapshotLost(JobEdit& edit, const v1::Snapshot& snapshot) {
  v1::Attempt& last = edit.attempt();
  const int saved = NewestCheckpointStep(edit);
  if (last.action().empty() || snapshot.state().step() <= saved) return;
  const std::string cost = absl::StrCat("In the end no snapshot outlasted the loss, which costs ",
                                        Count(last.end_step() - saved, "step"), ".");
  absl::StrAppend(last.mutable_action(), " ", cost);
  edit.store.PutAttempt(edit.job.id(), last);
  edit.Note(v1::Event::WARNING, cost);
}

void ScatterSnapshot(JobEdit& edit) {
  if (!edit.record.has_snapshot()) return;
  if (!IsWhollyHeld(edit.record, edit.record.snapshot())) {
    if (edit.attempt().cause() == v1::Attempt::NODE_LOST) {
      NoteSnapshotLost(edit, edit.record.snapshot());
    }
    return DropSnapshot(edit);
  }
  edit.record.set_snapshot_scattered(true);
}

}  // namespace ballast
