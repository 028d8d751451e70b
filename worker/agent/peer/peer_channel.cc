#include "worker/agent/peer/peer_channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/base/proto_json.h"
#include "common/rpc/rpc.h"
#include "common/storage/checksum.h"
#include "worker/agent/link/network.h"

namespace ballast {
namespace {

// It stays in the processor's cache from the read through the checksum to the write.
constexpr int64_t kPieceBytes = 256 << 10;
constexpr uint32_t kMaxHelloBytes = 1 << 10;

std::string Hmac(std::string_view key, std::string_view text) {
  std::string mac(32, '\0');
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(),
       reinterpret_cast<unsigned char*>(mac.data()), nullptr);
  return mac;
}

v1::PeerHello Hello(const std::string& job) {
  v1::PeerHello hello;
  hello.set_job_id(job);
  hello.set_nonce(RandomHex(16));
  return hello;
}

absl::Status Broken() {
  if (errno == EAGAIN) errno = ETIMEDOUT;
  return absl::UnavailableError(Errno("its connection").message());
}

}  // namespace

PeerChannel::PeerChannel(Fd socket, bool opened) : socket_(std::move(socket)), opened_(opened) {
  const timeval limit = absl::ToTimeval(kPeerPatience);
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO}) {
    setsockopt(fd(), SOL_SOCKET, option, &limit, sizeof limit);
  }
  const int on = 1;
  setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

absl::StatusOr<PeerChannel> PeerChannel::Open(const v1::Peer& peer, const std::string& job,
                                              const std::string& secret) {
  ASSIGN_OR_RETURN(Fd socket, Connect(peer.address(), peer.port(), kPeerPatience));
  PeerChannel channel(std::move(socket), /*opened=*/true);
  const v1::PeerHello ours = Hello(job);
  v1::PeerHello theirs;
  RETURN_IF_ERROR(channel.Send(ours));
  RETURN_IF_ERROR(channel.Receive(theirs));
  channel.Agree(ours, theirs, secret);
  return channel;
}

absl::StatusOr<PeerChannel> PeerChannel::Accept(
    Fd socket, const std::function<std::string(const std::string& job)>& secret_of) {
  PeerChannel channel(std::move(socket), /*opened=*/false);
  v1::PeerHello theirs;
  RETURN_IF_ERROR(channel.Receive(theirs));
  std::string secret = secret_of(theirs.job_id());
  if (secret.empty()) return absl::PermissionDeniedError("this node has no part in that job");
  const v1::PeerHello ours = Hello(theirs.job_id());
  RETURN_IF_ERROR(channel.Send(ours));
  channel.Agree(theirs, ours, std::move(secret));
  return channel;
}

void PeerChannel::Agree(const v1::PeerHello& opener, const v1::PeerHello& other,
                        std::string secret) {
  job_ = opener.job_id();
  secret_ = std::move(secret);
  key_ = Hmac(secret_, absl::StrCat(opener.nonce().size(), ":", opener.nonce(), other.nonce()));
}

std::string PeerChannel::Mac(bool from_opener, std::string_view message) {
  if (key_.empty()) return "";
  const int side = from_opener ? 1 : 0;
  return Hmac(key_, absl::StrCat(side, ":", counts_.at(side)++, ":", message));
}

absl::Status PeerChannel::Write(std::string_view data) {
  while (!data.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(send(fd(), data.data(), data.size(), MSG_NOSIGNAL));
    if (put < 0) return Broken();
    data.remove_prefix(put);
  }
  return absl::OkStatus();
}

absl::Status PeerChannel::Read(std::span<char> data) {
  while (!data.empty()) {
    const ssize_t got = TEMP_FAILURE_RETRY(recv(fd(), data.data(), data.size(), MSG_WAITALL));
    if (got == 0) return absl::UnavailableError("it closed the connection");
    if (got < 0) return Broken();
    data = data.subspan(got);
  }
  return absl::OkStatus();
}

absl::Status PeerChannel::Send(const google::protobuf::Message& message) {
  const std::string bytes = message.SerializeAsString();
  const uint32_t length = htonl(bytes.size());
  return Write(absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), sizeof length),
                            bytes, Mac(opened_, bytes)));
}

absl::Status PeerChannel::Receive(google::protobuf::Message& message) {
  uint32_t length = 0;
  RETURN_IF_ERROR(Read({reinterpret_cast<char*>(&length), sizeof length}));
  if (ntohl(length) > (key_.empty() ? kMaxHelloBytes : kMaxRequestBytes)) {
    return absl::UnavailableError("it sent too long a message");
  }
  std::string bytes(ntohl(length), '\0');
  RETURN_IF_ERROR(Read(bytes));
  const std::string expected = Mac(!opened_, bytes);
  std::string mac(expected.size(), '\0');
  RETURN_IF_ERROR(Read(mac));
  if (CRYPTO_memcmp(mac.data(), expected.data(), mac.size()) != 0 ||
      !message.ParseFromString(bytes)) {
    return absl::UnavailableError("it does not know the task's secret");
  }
  return absl::OkStatus();
}

absl::Status PeerChannel::SendAnswer(const absl::Status& status, v1::PeerAnswer answer) {
  answer.set_code(static_cast<int32_t>(status.code()));
  answer.set_message(AsUtf8(status.message()));
  return Send(answer);
}

absl::StatusOr<v1::PeerAnswer> PeerChannel::AwaitAnswer(const Meter& meter) {
  v1::PeerAnswer answer;
  RETURN_IF_ERROR(Receive(answer));
  while (answer.working()) {
    RETURN_IF_ERROR(meter(0));
    RETURN_IF_ERROR(Receive(answer));
  }
  RETURN_IF_ERROR(absl::Status(static_cast<absl::StatusCode>(answer.code()), answer.message()));
  return answer;
}

absl::StatusOr<v1::PeerAnswer> PeerChannel::Ask(const v1::PeerRequest& request,
                                                const Meter& meter) {
  RETURN_IF_ERROR(Send(request));
  return AwaitAnswer(meter);
}

absl::Status PeerChannel::SendBytes(int file, int64_t offset, int64_t bytes,
                                    const std::function<bool()>& is_intact, const Meter& meter) {
  std::string piece;
  Checksummer sum;
  bool whole = true;
  for (int64_t done = 0; done < bytes; done += std::ssize(piece)) {
    piece.resize(std::min(kPieceBytes, bytes - done));
    // Not from a mapping, since a script may shrink its slot.
    whole = pread(file, piece.data(), piece.size(), offset + done) == std::ssize(piece) && whole;
    sum.Add(piece);
    RETURN_IF_ERROR(Write(piece));
    RETURN_IF_ERROR(meter(std::ssize(piece)));
  }
  v1::PeerAnswer end;
  end.set_checksum(sum.Finish());
  absl::Status status =
      whole && is_intact() ? absl::OkStatus() : absl::AbortedError("the snapshot was overwritten");
  RETURN_IF_ERROR(SendAnswer(status, end));
  return status;
}

absl::Status PeerChannel::ReceiveBytes(int file, int64_t offset, int64_t bytes,
                                       const Meter& meter) {
  std::string piece;
  Checksummer sum;
  for (int64_t done = 0; done < bytes; done += std::ssize(piece)) {
    piece.resize(std::min(kPieceBytes, bytes - done));
    RETURN_IF_ERROR(Read(piece));
    sum.Add(piece);
    errno = ENOSPC;  // What a short write means.
    if (pwrite(file, piece.data(), piece.size(), offset + done) != std::ssize(piece)) {
      return absl::UnavailableError(Errno("a shard could not be kept").message());
    }
    RETURN_IF_ERROR(meter(std::ssize(piece)));
  }
  ASSIGN_OR_RETURN(const v1::PeerAnswer end, AwaitAnswer(meter));
  if (end.checksum() == sum.Finish()) return absl::OkStatus();
  return absl::UnavailableError("a shard changed on its way");
}

}  // namespace ballast
