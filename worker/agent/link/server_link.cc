#include "worker/agent/link/server_link.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/rpc/rpc.h"

namespace ballast {
namespace {

// Step rows wait this long to share a message.
constexpr std::chrono::milliseconds kBatchInterval(250);
constexpr std::chrono::milliseconds kHeartbeat(1000);
constexpr std::chrono::milliseconds kReconnectDelay(100);

}  // namespace

ServerLink::ServerLink(const std::shared_ptr<grpc::Channel>& channel, std::string address,
                       std::string token, const v1::Node& node, Path ready_file)
    : address_(std::move(address)),
      token_(std::move(token)),
      ready_file_(std::move(ready_file)),
      stub_(v1::AgentLink::NewStub(channel)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  hello_.set_protocol_version(kAgentProtocolVersion);
  *hello_.mutable_node() = node;
  hello_.set_incarnation(RandomHex(8));
  thread_ = std::thread([this] { KeepConnected(); });
}

ServerLink::~ServerLink() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    if (context_ != nullptr) context_->TryCancel();
  }
  changed_.notify_all();
  thread_.join();
}

int64_t ServerLink::Send(v1::Report report) {
  const std::scoped_lock lock(mutex_);
  const v1::RankReport& inner = report.from_rank().report();
  urgent_ = urgent_ || !(inner.has_progress() || inner.has_peak_memory_bytes() ||
                         inner.has_event() || report.has_copied());
  report.set_sequence(++sequence_);
  unacknowledged_.push_back(std::move(report));
  if (urgent_) changed_.notify_all();
  return sequence_;
}

void ServerLink::AnnounceLeaving() {
  const std::scoped_lock lock(mutex_);
  hello_.mutable_node()->set_state(v1::Node::LEAVING);
  urgent_ = true;
  changed_.notify_all();
}

std::optional<v1::Orders> ServerLink::TakeOrders() {
  eventfd_t ignored = 0;
  eventfd_read(fd(), &ignored);
  const std::scoped_lock lock(mutex_);
  return std::exchange(orders_, std::nullopt);
}

bool ServerLink::AllAcknowledged() {
  const std::scoped_lock lock(mutex_);
  return unacknowledged_.empty();
}

bool ServerLink::IsAcknowledged(int64_t sequence) {
  const std::scoped_lock lock(mutex_);
  return unacknowledged_.empty() || unacknowledged_.front().sequence() > sequence;
}

std::vector<v1::RankReport> ServerLink::UnacknowledgedRows(const std::string& job, int task) {
  constexpr size_t kMostReports = 2000;
  std::vector<v1::RankReport> rows;
  const std::scoped_lock lock(mutex_);
  if (unacknowledged_.size() > kMostReports) return rows;
  size_t bytes = 0;
  for (const v1::Report& report : unacknowledged_) {
    const v1::RankReport& said = report.from_rank().report();
    if (report.job_id() != job || report.task() != task ||
        !(said.has_progress() || said.has_event()))
      continue;
    bytes += rows.emplace_back(said).ByteSizeLong();
  }
  if (bytes > kMaxRequestBytes / 8) rows.clear();
  return rows;
}

bool ServerLink::connected() {
  const std::scoped_lock lock(mutex_);
  return answered_ && !broken_;
}

absl::Status ServerLink::refusal() {
  const std::scoped_lock lock(mutex_);
  return refusal_;
}

void ServerLink::KeepConnected() {
  bool complained = false;
  while (true) {
    const absl::Status ended = FromGrpc(Converse());
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    // Once it has been let in, its jobs matter more than a server that is set up wrongly.
    if (sequence_ == 0 && (absl::IsUnauthenticated(ended) || absl::IsPermissionDenied(ended) ||
                           absl::IsFailedPrecondition(ended))) {
      refusal_ = Invalid(address_, " refused this agent: ", ended.message());
      eventfd_write(fd(), 1);
      return;
    }
    if (!std::exchange(complained, true) || answered_) {
      Log("No link to ", address_, " (", ended.message(), "). Jobs go on; trying again.");
    }
    if (changed_.wait_for(lock, kReconnectDelay, [&] { return stopping_; })) return;
  }
}

grpc::Status ServerLink::Converse() {
  grpc::ClientContext context;
  AddToken(context, token_);
  std::optional<v1::AgentMessage> message = v1::AgentMessage();
  {
    const std::scoped_lock lock(mutex_);
    if (stopping_) return grpc::Status::CANCELLED;
    context_ = &context;
    broken_ = answered_ = false;
    *message->mutable_hello() = hello_;
  }
  const std::unique_ptr<Stream> stream = stub_->Attach(&context);
  std::thread listener([&] { Listen(*stream); });
  for (int64_t sent = 0; message && stream->Write(*message);) message = NextMessage(sent);
  listener.join();
  grpc::Status status = stream->Finish();
  const std::scoped_lock lock(mutex_);
  context_ = nullptr;
  return status;
}

void ServerLink::Listen(Stream& stream) {
  for (v1::ServerMessage message; stream.Read(&message);) {
    const std::scoped_lock lock(mutex_);
    if (!std::exchange(answered_, true)) {
      Log("Connected to ", address_, ".");
      if (!ready_file_.empty()) File::Open(ready_file_, O_WRONLY | O_CREAT).IgnoreError();
    }
    hello_.set_acknowledged(std::max(hello_.acknowledged(), message.acknowledged()));
    while (!unacknowledged_.empty() &&
           unacknowledged_.front().sequence() <= message.acknowledged()) {
      unacknowledged_.pop_front();
    }
    if (message.has_orders()) orders_ = message.orders();
    eventfd_write(fd(), 1);
  }
  if (!ready_file_.empty()) unlink(ready_file_.c_str());
  const std::scoped_lock lock(mutex_);
  broken_ = true;
  changed_.notify_all();
}

std::optional<v1::AgentMessage> ServerLink::NextMessage(int64_t& sent) {
  std::unique_lock lock(mutex_);
  for (auto waited = kBatchInterval;
       !changed_.wait_for(lock, kBatchInterval, [&] { return urgent_ || broken_ || stopping_; });
       waited += kBatchInterval) {
    if (sequence_ > sent || waited >= kHeartbeat) break;
  }
  if (broken_ || stopping_) return std::nullopt;
  v1::AgentMessage message;
  message.set_leaving(hello_.node().state() == v1::Node::LEAVING);
  auto next = std::ranges::upper_bound(unacknowledged_, sent, {}, &v1::Report::sequence);
  for (size_t bytes = 0; next != unacknowledged_.end() && bytes < kMaxRequestBytes / 4; ++next) {
    bytes += next->ByteSizeLong();
    sent = next->sequence();
    *message.add_reports() = *next;
  }
  urgent_ = next != unacknowledged_.end();
  if (!urgent_) sent = sequence_;
  return message;
}

}  // namespace ballast
