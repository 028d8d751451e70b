#pragma once

#include <sys/types.h>

#include <memory>
#include <vector>

#include "absl/time/clock.h"
#include "ballast/v1/coordinator.grpc.pb.h"
#include "ballast/v1/plan.pb.h"
#include "common/rpc/rpc.h"

namespace ballast {

// A real ballast-server on loopback, with its state in `folder`. Any failure throws.
class TestServer {
 public:
  using Stub = v1::Coordinator::Stub;

  explicit TestServer(const Path& folder);
  ~TestServer();

  const std::string& token() const { return token_; }
  // Each is a connection of its own.
  std::shared_ptr<grpc::Channel> Connect() const {
    return OpenChannel(addresses_.grpc_address()).value();
  }

  template <typename Request, typename Response>
  Response Call(Stub& stub,
                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request) const {
    grpc::ClientContext context;
    AddToken(context, token_);
    Response response;
    const grpc::Status status = (stub.*method)(&context, request, &response);
    if (!status.ok()) throw std::runtime_error(status.error_message());
    return response;
  }

  // Fetches /metrics, and returns its size.
  int64_t Scrape() const;
  int64_t PeakResidentBytes() const;

 private:
  pid_t pid_ = 0;
  v1::Server addresses_;
  std::string token_;
};

// A job as people submit them, of eight ranks.
v1::CreateJobRequest TypicalJob(int number);
v1::Plan TypicalPlan();

template <typename Work>
double Milliseconds(const Work& work) {
  const absl::Time began = absl::Now();
  work();
  return absl::ToDoubleMilliseconds(absl::Now() - began);
}

double Quantile(std::vector<double> values, double share);

}  // namespace ballast
