// A connection between two agents of one job. It is plain TCP, since a snapshot after every step
// can afford neither gRPC's copies nor a cipher.
//
// A message is its length in four bytes, its bytes, and their HMAC-SHA256. The key is made from the
// task's secret and both sides' nonces, and the messages are counted, so that the secret never
// travels and nothing can be replayed. A shard's bytes go bare, and then a message with their
// checksum.
#pragma once

#include <functional>

#include "absl/time/time.h"
#include "ballast/v1/agent.pb.h"
#include "ballast/v1/peer.pb.h"
#include "common/storage/object_store.h"

namespace ballast {

// Any silence of this length breaks it.
inline constexpr absl::Duration kPeerPatience = absl::Seconds(5);

// For one thread. After UNAVAILABLE, or an error from a `meter`, it is of no more use.
class PeerChannel {
 public:
  // FAILED_PRECONDITION if nothing listens there.
  static absl::StatusOr<PeerChannel> Open(const v1::Peer& peer, const std::string& job,
                                          const std::string& secret);
  // `secret_of` a job is empty if this node has no part in it.
  static absl::StatusOr<PeerChannel> Accept(
      Fd socket, const std::function<std::string(const std::string& job)>& secret_of);

  int fd() const { return socket_.get(); }
  const std::string& job() const { return job_; }
  const std::string& secret() const { return secret_; }

  absl::Status Send(const google::protobuf::Message& message);
  absl::Status Receive(google::protobuf::Message& message);
  absl::Status SendAnswer(const absl::Status& status, v1::PeerAnswer answer = {});
  // An answer's error is the result. `meter` is asked while the other side is at work.
  absl::StatusOr<v1::PeerAnswer> AwaitAnswer(const Meter& meter);
  absl::StatusOr<v1::PeerAnswer> Ask(const v1::PeerRequest& request, const Meter& meter);

  // From a file at `offset`. Unless it `is_intact` afterwards, both sides get ABORTED.
  absl::Status SendBytes(int file, int64_t offset, int64_t bytes,
                         const std::function<bool()>& is_intact, const Meter& meter);
  absl::Status ReceiveBytes(int file, int64_t offset, int64_t bytes, const Meter& meter);

 private:
  PeerChannel(Fd socket, bool opened);

  absl::Status Write(std::string_view data);
  absl::Status Read(std::span<char> data);
  // Of the next message that one side sends. Empty before there is a key.
  std::string Mac(bool from_opener, std::string_view message);
  void Agree(const v1::PeerHello& opener, const v1::PeerHello& other, std::string secret);

  Fd socket_;
  bool opened_;
  std::string job_;
  std::string secret_;
  std::string key_;
  // Of messages, by whether the opener sent them.
  std::array<int64_t, 2> counts_ = {};
};

}  // namespace ballast
