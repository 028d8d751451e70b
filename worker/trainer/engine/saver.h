// Decides when an attempt takes snapshots and checkpoints, takes them, and tells the agent.
// Clocks differ, so each rank votes and all act on the tally.
#pragma once

#include <optional>

#include "absl/time/time.h"
#include "worker/trainer/checkpoint/snapshots.h"
#include "worker/trainer/engine/agent_link.h"

namespace ballast {

class Saver {
 public:
  // A tally has what any rank's vote has.
  enum Vote : uint8_t { kCheckpointDue = 1, kSnapshotTooSoon = 2, kWriting = 4 };

  // `snapshots` is null for a job that saves in the foreground.
  Saver(const v1::Assignment& assignment, const std::vector<StateTensor>& tensors,
        Snapshots* snapshots, Collectives& ranks, AgentLink& agent);

  // Collective. Nobody should learn at hour ten that the job cannot be saved.
  absl::Status Prove(int64_t checkpoint_bytes, int64_t total_steps);

  // Call before the state's tensors change.
  void AwaitSnapshot();
  // Call once they have changed, before the vote.
  void NoteState(const v1::Snapshot& now);
  int VoteAt(int step) const;
  // Collective, between steps. If a save fails, training goes on and the next is due soon.
  void Act(const v1::Snapshot& now, int tally);
  // Collective, for the end and for a pause: tries until the step is saved.
  void MustSave(const v1::Snapshot& now);
  // Collective, for a preemption: tries once, and returns whether the step is saved.
  bool SaveToYield(const v1::Snapshot& now);
  // Not OK, on all ranks, once a state was refused for not being finite.
  const absl::Status& fault() const { return fault_; }

 private:
  bool MaySnapshot(int step) const;
  bool IsDue(int step) const;
  void Begin(const v1::Snapshot& now, bool in_background);
  CheckpointWriter::Publisher MakePublisher(const Path& folder, absl::Time began,
                                            bool in_background);
  void Advance();
  // Waits for the checkpoint that is being written, if any. False if `patience` ran out.
  bool Finish(absl::Duration patience);
  void WarnOfSlowStorage(int step);

  // The checkpoint that is being written.
  struct Save {
    CheckpointWriter writer;
    int step = 0;
    bool among_best = false;
    absl::Time began;
    // The next one has waited for it in vain.
    bool outwaited = false;
  };

  const v1::Assignment& assignment_;
  const std::vector<StateTensor>& tensors_;
  Snapshots* snapshots_;
  Collectives& ranks_;
  AgentLink& agent_;
  std::optional<Save> save_;
  absl::Status fault_;
  int saved_step_;
  // Nothing else can be done until it is saved.
  bool last_ = false;
  bool yielding_ = false;
  absl::Duration interval_;
  absl::Time due_;
  absl::Duration retry_delay_;
  absl::Time retry_time_ = absl::InfinitePast();
  absl::Time warned_ = absl::InfinitePast();
  // Journal entries that are not yet on disk, and where they go.
  std::string journal_;
  int64_t journal_offset_ = 0;
  // How long training has stood still for the checkpoint that is being written.
  std::shared_ptr<std::atomic<double>> stall_seconds_;
};

}  // namespace ballast
