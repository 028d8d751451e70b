#pragma once

#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ballast/v1/rank.pb.h"
#include "worker/trainer/base/torch.h"
#include "worker/trainer/device/wait_clock.h"

namespace ballast {

// A collective broke, most likely because another rank died.
class PeerLost : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The ranks of one attempt. Every rank must make the same calls in the same order. Tensors on GPUs
// go through NCCL. All else goes through Gloo, so that agreeing on something never waits for a GPU.
class Collectives {
 public:
  using Ticket = int64_t;

  // Waits for all ranks.
  Collectives(const v1::RankCommand::Start& start, at::Device device);

  int rank() const { return gloo_->getRank(); }
  int size() const { return gloo_->getSize(); }

  // `whole` has one equal part for each rank, and must be left alone from Start to Finish. Work
  // that is queued on the device after Finish sees the result.
  //
  // Fills in the others' parts.
  Ticket StartGather(const at::Tensor& whole);
  void FinishGather(Ticket ticket);
  // Sums our part of every rank's `whole` into `sum`, which may be that very part.
  Ticket StartReduce(const at::Tensor& whole);
  void FinishReduce(Ticket ticket, at::Tensor sum, bool adds);

  // Between two ranks, on the host. Each waits for the other.
  void Send(int peer, const at::Tensor& tensor);
  void Receive(int peer, const at::Tensor& tensor);

  // By rank. All ranks get the same numbers, so they reach the same decisions.
  std::vector<std::vector<double>> Exchange(const std::vector<double>& mine);
  // By rank; each is cut to `bytes`.
  std::vector<std::string> ExchangeText(const std::string& mine, int64_t bytes = 2048);
  // The first error that any rank has.
  absl::Status Agree(const absl::Status& mine);
  void Barrier() { Exchange({0}); }

  // The time spent in collectives since the last call: mostly waiting for slower ranks.
  absl::Duration TakeWaitTime() { return host_waits_.Take() + device_waits_.Take(); }

 private:
  // Far more than are ever in flight. Send has the next one.
  static constexpr int kTags = 1024;

  struct Pending {
    bool on_host = true;
    std::vector<c10::intrusive_ptr<c10d::Work>> works;
    // What a reduction has to add up once they are done, our own part first.
    std::vector<at::Tensor> terms;
  };

  template <typename Call>
  void Guarded(bool on_host, const Call& call);
  void CheckPeers(c10d::Store& store);
  Pending& Begin(const at::Tensor& whole);
  void Trade(int peer, const at::Tensor& sent, const at::Tensor& received, Pending& pending);
  Pending Finish(Ticket ticket);
  // By rank.
  at::Tensor GatherRows(const at::Tensor& mine);

  WaitClock host_waits_{at::kCPU};
  WaitClock device_waits_;
  c10::intrusive_ptr<c10d::Backend> gloo_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
  Ticket last_ticket_ = 0;
  // Here, so that memory which is in flight outlives an error.
  std::map<Ticket, Pending> pending_;
};

}  // namespace ballast
