#include "worker/trainer/sharding/rendezvous.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <mutex>
#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "common/ipc/line_channel.h"
#include "common/ipc/rank_process.h"
#include "common/storage/checksum.h"

namespace ballast {
namespace {

using v1::StoreCall;
using Bytes = std::vector<uint8_t>;

void LimitReads(const LineChannel& channel, int seconds) {
  const timeval limit{.tv_sec = seconds, .tv_usec = 0};
  setsockopt(channel.fd(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

bool Receive(LineChannel& channel, StoreCall& call) {
  return channel.Receive(call).value_or(LineChannel::Got::kClosed) == LineChannel::Got::kMessage;
}

StoreCall Answer(const StoreCall& call, c10d::Store& store) {
  StoreCall answer;
  if (call.kind() == StoreCall::SET) store.set(call.key(), call.value());
  if (call.kind() == StoreCall::GET) answer.set_value(store.get_to_str(call.key()));
  if (call.kind() == StoreCall::ADD) answer.set_number(store.add(call.key(), call.number()));
  if (call.kind() == StoreCall::DELETE) answer.set_number(store.deleteKey(call.key()) ? 1 : 0);
  if (call.kind() == StoreCall::CHECK) answer.set_number(store.check({call.key()}) ? 1 : 0);
  if (call.kind() == StoreCall::COUNT) answer.set_number(store.getNumKeys());
  return answer;
}

void ServeOne(LineChannel channel, const std::string& secret, c10d::Store& store) {
  StoreCall call;
  LimitReads(channel, 10);
  // Checksums first, so that the time taken says nothing of how much was right.
  if (!Receive(channel, call) || Checksum(call.value()) != Checksum(secret) ||
      call.value() != secret) {
    return;
  }
  LimitReads(channel, 0);
  while (Receive(channel, call) && channel.Send(Answer(call, store)).ok()) {
  }
}

void Serve(const std::string& secret, const c10::intrusive_ptr<c10d::Store>& store) {
  while (true) {
    Fd peer(accept4(kRendezvousFd, nullptr, nullptr, SOCK_CLOEXEC));
    if (!peer.valid()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      continue;
    }
    std::thread([secret, store, peer = std::move(peer)]() mutable {
      ServeOne(LineChannel(std::move(peer)), secret, *store);
    }).detach();
  }
}

Fd Connect(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found);
  TORCH_CHECK(error == 0, host, ": ", gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Fd link(socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(link.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  TORCH_CHECK(connect(link.get(), found->ai_addr, found->ai_addrlen) == 0,
              Errno(absl::StrCat("rank 0, at ", host, " port ", port)).message());
  return link;
}

class RemoteStore final : public c10d::Store {
 public:
  explicit RemoteStore(v1::RankCommand::Start start)
      : start_(std::move(start)),
        channel_(Connect(start_.rendezvous_address(), start_.rendezvous_port())) {
    StoreCall hello;
    hello.set_value(start_.rendezvous_secret());
    channel_.Send(hello).IgnoreError();  // The first call will say so.
  }

  c10::intrusive_ptr<Store> clone() override { return c10::make_intrusive<RemoteStore>(start_); }
  void set(const std::string& key, const Bytes& value) override {
    Call(StoreCall::SET, key, value);
  }
  Bytes get(const std::string& key) override {
    const StoreCall answer = Call(StoreCall::GET, key);
    return {answer.value().begin(), answer.value().end()};
  }
  int64_t add(const std::string& key, int64_t value) override {
    return Call(StoreCall::ADD, key, {}, value).number();
  }
  bool deleteKey(const std::string& key) override {
    return Call(StoreCall::DELETE, key).number() != 0;
  }
  bool check(const std::vector<std::string>& keys) override {
    return std::ranges::all_of(
        keys, [&](const std::string& key) { return Call(StoreCall::CHECK, key).number() != 0; });
  }
  int64_t getNumKeys() override { return Call(StoreCall::COUNT, "").number(); }
  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }
  // Hangs are for the agent to find.
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& /*timeout*/) override {
    wait(keys);
  }

 private:
  StoreCall Call(StoreCall::Kind kind, const std::string& key, const Bytes& value = {},
                 int64_t number = 0) {
    StoreCall call;
    call.set_kind(kind);
    call.set_key(key);
    call.set_value(std::string(value.begin(), value.end()));
    call.set_number(number);
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(channel_.Send(call).ok() && Receive(channel_, call), "rank 0 has closed its store");
    return call;
  }

  v1::RankCommand::Start start_;
  std::mutex mutex_;
  LineChannel channel_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> JoinRendezvous(const v1::RankCommand::Start& start,
                                               std::chrono::milliseconds timeout) {
  if (start.rank() != 0) return c10::make_intrusive<RemoteStore>(start);
  c10::intrusive_ptr<c10d::Store> store = c10::make_intrusive<c10d::HashStore>();
  store->setTimeout(timeout);
  std::thread(Serve, start.rendezvous_secret(), store).detach();
  return store;
}

}  // namespace ballast
