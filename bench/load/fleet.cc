#include "bench/load/fleet.h"

#include <mutex>
#include <set>

#include "absl/synchronization/notification.h"
#include "ballast/v1/agent.grpc.pb.h"
#include "common/base/units.h"

namespace ballast {

class SimulatedNode final : public grpc::ClientBidiReactor<v1::AgentMessage, v1::ServerMessage> {
 public:
  SimulatedNode(const TestServer& server, int number)
      : stub_(v1::AgentLink::NewStub(server.Connect())) {
    v1::Hello& hello = *next_.mutable_hello();
    hello.set_protocol_version(kAgentProtocolVersion);
    hello.set_incarnation("first");
    hello.mutable_node()->set_name(absl::StrCat("node-", number));
    for (int gpu = 0; gpu < 8; ++gpu) hello.mutable_node()->add_gpus()->set_index(gpu);
    AddToken(context_, server.token());
    stub_->async()->Attach(&context_, this);
    AddHold();
    StartRead(&read_);
    Speak();
    StartCall();
  }

  void End() {
    context_.TryCancel();
    {
      const std::scoped_lock lock(mutex_);
      ended_ = true;
    }
    RemoveHold();
    done_.WaitForNotification();
  }

  // With no attempt, a heartbeat.
  void Step() {
    const std::scoped_lock lock(mutex_);
    for (auto& [key, step] : training_) {
      v1::RankReport::Progress& progress =
          *Add(key).mutable_from_rank()->mutable_report()->mutable_progress();
      progress.mutable_state()->set_step(++step);
      progress.mutable_step()->set_step(step);
      progress.mutable_step()->set_loss(1.0 / step);
      progress.mutable_step()->set_seconds(1);
      *progress.mutable_step()->mutable_end_time() = ToProto(absl::Now());
    }
    Speak();
  }

 private:
  using Key = std::pair<std::string, int>;

  v1::Report& Add(const Key& key) {
    v1::Report& report = *next_.add_reports();
    report.set_sequence(++sequence_);
    report.set_job_id(key.first);
    report.set_task(key.second);
    return report;
  }

  void Speak() {
    if (ended_ || std::exchange(writing_, true)) return;
    written_ = std::exchange(next_, {});
    StartWrite(&written_);
  }

  void HandleOrder(const v1::Task& task) {
    const Key key(task.job_id(), task.number());
    if (task.order() != v1::Task::RUN) {
      if (training_.erase(key) > 0 || begun_.insert(key).second) Add(key).mutable_ended();
    } else if (begun_.insert(key).second && task.has_train()) {
      Add(key).mutable_launched()->set_rendezvous_port(1);
      *Add(key).mutable_from_rank()->mutable_report()->mutable_started()->mutable_time() =
          ToProto(absl::Now());
      training_[key] = 0;
    } else if (task.has_prepare() && prepared_.insert(key).second) {
      *Add(key).mutable_planning()->mutable_plan() = TypicalPlan();
      Add(key).mutable_ended();
    }
  }

  void OnReadDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    if (!ok || ended_) return;
    for (const v1::Task& task : read_.orders().tasks()) HandleOrder(task);
    if (!next_.reports().empty()) Speak();
    StartRead(&read_);
  }

  void OnWriteDone(bool ok) override {
    const std::scoped_lock lock(mutex_);
    writing_ = !ok;
    if (!next_.reports().empty()) Speak();
  }

  void OnDone(const grpc::Status& /*status*/) override { done_.Notify(); }

  std::unique_ptr<v1::AgentLink::Stub> stub_;
  grpc::ClientContext context_;
  absl::Notification done_;
  std::recursive_mutex mutex_;
  v1::ServerMessage read_;
  v1::AgentMessage written_;
  v1::AgentMessage next_;
  bool writing_ = false;
  bool ended_ = false;
  int64_t sequence_ = 0;
  std::set<Key> begun_;
  std::set<Key> prepared_;
  // Each attempt's step.
  std::map<Key, int> training_;
};

Fleet::Fleet(const TestServer& server, int nodes) {
  for (int number = 0; number < nodes; ++number)
    nodes_.push_back(std::make_unique<SimulatedNode>(server, number));
  ticker_ = std::thread([this] {
    // Spread evenly over each second.
    absl::Time due = absl::Now();
    for (size_t turn = 0; !stopping_; ++turn) {
      absl::SleepFor((due += absl::Seconds(1) / nodes_.size()) - absl::Now());
      nodes_[turn % nodes_.size()]->Step();
    }
  });
}

Fleet::~Fleet() {
  stopping_ = true;
  ticker_.join();
  for (const auto& node : nodes_) node->End();
}

}  // namespace ballast
