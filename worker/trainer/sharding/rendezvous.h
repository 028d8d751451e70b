// The key-value store through which Gloo and NCCL find each other's addresses and ids. c10d's
// TCPStore lets anyone read and write those; this one serves only who knows the attempt's secret.
#pragma once

#include <chrono>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "ballast/v1/rank.pb.h"

namespace ballast {

// Rank 0 also serves it, on the socket that it has inherited. Its calls throw if rank 0 is gone.
c10::intrusive_ptr<c10d::Store> JoinRendezvous(const v1::RankCommand::Start& start,
                                               std::chrono::milliseconds timeout);

}  // namespace ballast
