#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/ipc/process.h"
#include "worker/agent/export/exporter.h"
#include "worker/agent/link/server_link.h"
#include "worker/agent/task/group.h"

namespace ballast {

// Makes what runs on this node match the server's orders. It decides nothing
// about recovery: it reports facts. It runs on the main thread, because its
// children die with the thread that started them.
class Agent {
 public:
  // `access` is as for Exporter.
  Agent(std::string name, NodeResources node, v1::ExportCommand access)
      : name_(std::move(name)), node_(std::move(node)), exporter_(node_, std::move(access)) {}

  // Until SIGTERM or SIGINT: then jobs save and stop. A second signal kills them.
  // `signals` must include SIGCHLD.
  absl::Status Run(const Signals& signals);

 private:
  // The job's id and the task's number.
  using Key = std::pair<std::string, int>;

  void Reconcile(bool has_new_orders);
  void AnswerProbes();
  void WarnIfLate(absl::Time now);
  void LookForStorage(absl::Time now);
  void Leave();
  void AwaitWork(const Signals& signals, absl::Time deadline) const;

  std::string name_;
  NodeResources node_;
  Exporter exporter_;
  v1::Orders orders_;
  // Ended ones stay while the orders name them, so that none runs twice.
  std::map<Key, std::unique_ptr<Group>> groups_;
  absl::Time look_time_ = absl::InfinitePast();
  std::set<std::string> answered_probes_;
  bool leaving_ = false;
  absl::Time leave_time_;
  absl::Time warning_time_ = absl::InfiniteFuture();
  int64_t uploaded_before_leaving_ = 0;
};

}  // namespace ballast
