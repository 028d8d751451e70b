#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ballast/v1/rank.pb.h"
#include "worker/trainer/device/wait_clock.h"
#include "worker/trainer/torch.h"

namespace ballast {

// A collective broke, most likely because another rank died.
class PeerLost : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The ranks of one attempt: NCCL on GPUs, Gloo on CPUs. Every rank must make the
// same calls in the same order. Each is complete, for work that is queued after
// it on the device, when it returns.
class Collectives {
 public:
  // Waits for all ranks.
  Collectives(const v1::RankCommand::Start& start, at::Device device);

  int rank() const { return backend_->getRank(); }
  int size() const { return backend_->getSize(); }

  // `full` has one equal part for each rank. Fills in the others' parts.
  void AllGather(at::Tensor full);
  // Adds to `shard` this rank's part of the sum of every rank's `full`.
  void ReduceScatterInto(const at::Tensor& shard, at::Tensor full);

  // By rank. All ranks get the same numbers, so they reach the same decisions.
  std::vector<std::vector<double>> Exchange(const std::vector<double>& mine);
  // By rank; each is cut to 2 KiB.
  std::vector<std::string> ExchangeText(const std::string& mine);
  // The first error that any rank has.
  absl::Status Agree(const absl::Status& mine);
  void Barrier() { Exchange({0}); }

  // The time spent in collectives since the last call: mostly waiting for slower ranks.
  absl::Duration TakeWaitTime() { return waits_.Take(); }

 private:
  template <typename Call>
  void Guarded(const Call& call);
  // By rank, on the CPU.
  at::Tensor GatherRows(const at::Tensor& mine);

  at::Device device_;
  WaitClock waits_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};

// Frees a tensor's memory now, although views of it may live on.
void ReleaseStorage(const at::Tensor& tensor);
// Gives it, and so those views, fresh memory.
void ReallocateStorage(const at::Tensor& tensor);

}  // namespace ballast
