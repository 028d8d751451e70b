#pragma once

#include <functional>
#include <optional>
#include <string>

#include "ballast/v1/coordinator.grpc.pb.h"
#include "client/cli/home.h"
#include "common/remote/server_store.h"
#include "common/rpc/rpc.h"

namespace ballast {

// The CLI's connection. A server that is restarting is waited for; one that stays
// away is UNAVAILABLE. For one thread at a time, but it can be copied.
class Client {
 public:
  using Stub = v1::Coordinator::Stub;
  template <typename Request, typename Response>
  using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

  Client(std::string address, std::string token, Trust trust = {})
      : address_(std::move(address)), token_(std::move(token)), trust_(std::move(trust)) {}
  // This user's local Ballast. The first call starts it if it is not running.
  explicit Client(Home home) : home_(std::move(home)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request) {
    Response response;
    RETURN_IF_ERROR(Retry([&](grpc::ClientContext& context) {
      context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(1));
      return ((*stub_).*method)(&context, request, &response);
    }));
    return response;
  }

  // Gives each page to `take` until it returns false.
  template <typename Request, typename Response, typename Take>
  absl::Status List(Method<Request, Response> method, Request request, const Take& take) {
    if (request.page_size() == 0) request.set_page_size(1000);
    do {
      ASSIGN_OR_RETURN(const Response page, Call(method, request));
      request.set_page_token(take(page) ? page.next_page_token() : "");
    } while (!request.page_token().empty());
    return absl::OkStatus();
  }

  // For a server that is away.
  void WaitWithoutLimit() { waits_without_limit_ = true; }

  // Only then is this process's environment one that a job could run in.
  bool is_local() const { return home_.has_value(); }
  // Known after the first call.
  const std::string& address() const { return address_; }

  absl::StatusOr<v1::Job> GetJob(const std::string& id);
  absl::StatusOr<v1::Sweep> GetSweep(const std::string& id);
  // Until the job ends or pauses, which is what it returns. No event is given twice.
  absl::StatusOr<v1::Job> Watch(const std::string& id,
                                const std::function<void(const v1::WatchJobResponse&)>& take);
  // Writes a new file, which appears whole or not at all.
  absl::Status Backup(const Path& file);
  // Runs `work` again for as long as the server or its storage is away, or only seems so after
  // some progress, which `work` tells by calling the meter.
  absl::Status Transfer(const std::function<absl::Status(ServerStore&, const Meter&)>& work);
  // One quick try.
  absl::StatusOr<v1::Server> Probe();

 private:
  absl::Status Retry(const std::function<grpc::Status(grpc::ClientContext&)>& call);
  // Finds or starts the local server, if that is the one.
  absl::Status Connect();

  std::optional<Home> home_;
  std::string address_;
  std::string token_;
  Trust trust_;
  std::shared_ptr<grpc::Channel> channel_;
  std::shared_ptr<Stub> stub_;
  bool waits_without_limit_ = false;
  // When the server last answered.
  absl::Time heard_ = absl::InfinitePast();
};

}  // namespace ballast
