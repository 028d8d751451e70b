#include "server/api/agent_service.h"

#include "common/base/log.h"
#include "common/rpc/rpc.h"

namespace ballast {
namespace {

// One message is read at a time, and the next only when that one is durable.
class Stream final : public grpc::ServerBidiReactor<v1::AgentMessage, v1::ServerMessage>,
                     public AgentFeed,
                     public std::enable_shared_from_this<Stream> {
 public:
  Stream(Core& core, const Tokens& tokens, grpc::CallbackServerContext& context)
      : core_(core),
        tokens_(tokens),
        context_(context),
        authorization_(AuthorizationIn(context.client_metadata())) {}

  void Begin() {
    until_done_ = shared_from_this();
    ReadNext(absl::OkStatus());
  }

  void Push(v1::ServerMessage message) override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return;
    // Each says all there is to say, so a slow agent needs only the last.
    if (next_ && !message.has_orders() && next_->has_orders())
      message.mutable_orders()->Swap(next_->mutable_orders());
    next_ = std::move(message);
    if (!writing_) WriteNext();
  }

  void Close(const absl::Status& why) override {
    const std::scoped_lock lock(mutex_);
    if (closed_) return;
    closed_ = ToGrpc(why);
    // A write to a node that is cut off would never end.
    writing_ ? context_.TryCancel() : Finish(*closed_);
  }

 private:
  void ReadNext(const absl::Status& last) {
    const absl::Status allowed =
        last.ok() ? tokens_.Check(authorization_, Right::kConnectNode).status() : last;
    const std::scoped_lock lock(mutex_);
    if (!allowed.ok()) Close(allowed);
    if (!closed_) StartRead(&read_);
  }

  void WriteNext() {
    writing_ = std::exchange(next_, std::nullopt);
    StartWrite(&*writing_);
  }

  absl::Status Apply(Cluster& cluster, absl::Time now) {
    if (session_ != 0) return cluster.Receive(node_, session_, read_, now);
    ASSIGN_OR_RETURN(session_, cluster.Attach(read_.hello(), now));
    node_ = read_.hello().node().name();
    core_.Subscribe(node_, session_, shared_from_this());
    Log("Node ", node_, " connected.");
    return absl::OkStatus();
  }

  void OnReadDone(bool ok) override {
    if (!ok) {
      Close(absl::OkStatus());
      return;
    }
    core_.Post([this](Cluster& cluster, absl::Time now) { return Apply(cluster, now); },
               [self = shared_from_this()](const absl::Status& status) { self->ReadNext(status); });
  }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    writing_.reset();
    if (closed_) {
      Finish(*closed_);
    } else if (!ok) {
      Close(absl::OkStatus());
    } else if (next_) {
      WriteNext();
    }
  }

  void OnCancel() override { Close(absl::CancelledError()); }

  void OnDone() override {
    std::shared_ptr<Stream> last;
    {
      // Whoever called Finish may still hold the lock.
      const std::scoped_lock lock(mutex_);
      last = std::move(until_done_);
    }
    // If this fails, the reload that follows ends the session too.
    core_.Post(
        [self = std::move(last)](Cluster& cluster, absl::Time now) {
          if (self->session_ == 0) return absl::OkStatus();
          cluster.Detach(self->node_, self->session_, now);
          Log("Node ", self->node_, " disconnected.");
          return absl::OkStatus();
        },
        nullptr);
  }

  Core& core_;
  const Tokens& tokens_;
  // Not to be touched once closed_ is set.
  grpc::CallbackServerContext& context_;
  std::string authorization_;
  std::shared_ptr<Stream> until_done_;
  v1::AgentMessage read_;
  // These two belong to the cluster's thread.
  std::string node_;
  int64_t session_ = 0;

  // gRPC may run a reaction inside the call that starts its operation.
  std::recursive_mutex mutex_;
  std::optional<v1::ServerMessage> writing_;
  std::optional<v1::ServerMessage> next_;
  std::optional<grpc::Status> closed_;
};

}  // namespace

grpc::ServerBidiReactor<v1::AgentMessage, v1::ServerMessage>* AgentService::Attach(
    grpc::CallbackServerContext* context) {
  const auto stream = std::make_shared<Stream>(core_, tokens_, *context);
  stream->Begin();
  return stream.get();
}

}  // namespace ballast
