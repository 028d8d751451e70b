#pragma once

#include <future>
#include <optional>

#include "worker/agent/task/group.h"

namespace ballast {

// Makes the export that the orders name, in a process of its own, and reports the result. It holds
// no slot. For the main thread.
class Exporter {
 public:
  // `access` has only the way to the server.
  Exporter(NodeResources node, v1::ExportCommand access)
      : node_(std::move(node)), command_(std::move(access)) {}

  // Call at each turn of the agent's loop. `wanted` is null for none; any other is killed.
  void Follow(const v1::ExportTask* wanted);
  // Of the folder in the scratch space that it is using, if any.
  std::optional<std::string> scratch_name() const;

 private:
  enum class Stage : uint8_t { kIdle, kMakingRoom, kRunning };

  std::string Name() const;
  void MakeRoom();
  absl::Status Launch();
  v1::ExportResult Reap();
  void End(v1::ExportResult result);
  void Fail(const absl::Status& why);

  NodeResources node_;
  // Its task stays once that has ended, so that it is not made twice.
  v1::ExportCommand command_;
  Stage stage_ = Stage::kIdle;
  std::future<absl::Status> room_;
  pid_t pid_ = 0;
  LineChannel channel_{Fd()};
};

}  // namespace ballast
