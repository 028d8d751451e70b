#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "absl/time/time.h"
#include "ballast/v1/agent.grpc.pb.h"
#include "common/base/files.h"

namespace ballast {

// The agent's stream to the server, kept up on threads of its own. Reports are
// numbered, held until they are acknowledged and sent again after a reconnect,
// so no caller ever waits for the server. Thread-safe.
class ServerLink {
 public:
  // `ready_file`, if not empty, exists exactly while the server answers.
  ServerLink(const std::shared_ptr<grpc::Channel>& channel, std::string address, std::string token,
             const v1::Node& node, Path ready_file);
  ~ServerLink();

  // Returns the report's sequence number.
  int64_t Send(v1::Report report);
  void AnnounceLeaving();

  // Readable when one of those below may have changed.
  int fd() const { return wake_.get(); }
  // The newest orders, once.
  std::optional<v1::Orders> TakeOrders();
  bool AllAcknowledged();
  bool IsAcknowledged(int64_t sequence);
  // A job's step rows and events that the server may not have yet. None if they are too many.
  std::vector<v1::RankReport> UnacknowledgedRows(const std::string& job, int task);
  bool connected();
  // Not OK once the server has turned this agent away for good.
  absl::Status refusal();

 private:
  using Stream = grpc::ClientReaderWriter<v1::AgentMessage, v1::ServerMessage>;

  void KeepConnected();
  grpc::Status Converse();
  void Listen(Stream& stream);
  // Nothing when the stream should end.
  std::optional<v1::AgentMessage> NextMessage(int64_t& sent);

  std::string address_;
  std::string token_;
  Path ready_file_;
  std::unique_ptr<v1::AgentLink::Stub> stub_;
  Fd wake_;

  std::mutex mutex_;
  std::condition_variable changed_;
  v1::Hello hello_;
  std::deque<v1::Report> unacknowledged_;
  int64_t sequence_ = 0;
  bool urgent_ = false;
  bool broken_ = false;
  bool stopping_ = false;
  // Whether the present stream has had an answer.
  bool answered_ = false;
  grpc::ClientContext* context_ = nullptr;
  std::optional<v1::Orders> orders_;
  absl::Status refusal_;
  std::thread thread_;
};

}  // namespace ballast
