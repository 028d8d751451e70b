#include "worker/agent/export/exporter.h"

#include <csignal>

#include "common/base/log.h"
#include "common/base/proto_json.h"
#include "common/export/export_task.h"
#include "common/job/records.h"

namespace ballast {

void Exporter::Follow(const v1::ExportTask* wanted) {
  const bool is_wanted = wanted != nullptr && wanted->id() == command_.task().id() &&
                         wanted->number() == command_.task().number();
  if (stage_ == Stage::kMakingRoom) {
    if (room_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
    stage_ = Stage::kIdle;
    absl::Status started = room_.get();
    if (is_wanted && started.ok()) started = Launch();
    if (!started.ok()) Fail(started);
  }
  if (stage_ == Stage::kRunning) {
    if (!is_wanted) {
      kill(-pid_, SIGKILL);
      kill(pid_, SIGKILL);  // It may not lead its group yet.
    }
    if (!HasEnded(pid_)) return;
    v1::ExportResult result = Reap();
    if (is_wanted) End(std::move(result));
  }
  if (wanted == nullptr) command_.clear_task();
  if (wanted == nullptr || is_wanted) return;
  *command_.mutable_task() = *wanted;
  MakeRoom();
}

std::optional<std::string> Exporter::scratch_name() const {
  return stage_ == Stage::kIdle ? std::nullopt : std::optional(Name());
}

std::string Exporter::Name() const {
  return absl::StrCat(command_.task().id(), "-", command_.task().number());
}

void Exporter::MakeRoom() {
  const v1::ExportTask& task = command_.task();
  Log("Starting ", task.job().id(), ": ", task.id(), ".");
  const bool downloads = node_.storage.access() != v1::Node::FOLDER;
  const int64_t bytes = task.scratch_bytes() + (downloads ? BytesOf(task.checkpoint()) : 0);
  const auto room = std::make_shared<std::promise<absl::Status>>();
  room_ = room->get_future();
  stage_ = Stage::kMakingRoom;
  node_.background.Run([room, bytes, name = Name(), &scratch = node_.storage.scratch()] {
    const absl::Status entered = scratch.Enter(name);
    room->set_value(entered.ok() ? scratch.Reserve(name, bytes) : entered);
  });
}

absl::Status Exporter::Launch() {
  const v1::ExportTask& task = command_.task();
  if (task.job().spec().model().trust_remote_code() && !node_.allows_commands)
    return absl::PermissionDeniedError("The model has its own code, and the node runs none");
  const Path scratch = node_.storage.scratch().JobFolder(Name());
  command_.set_scratch(scratch);
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(
      pid_,
      node_.launcher.Run(SiblingProgram("ballast"), scratch / "log", {ends.second.get()},
                         HubEnvironment(task.environment(), node_.allows_commands), kExporterName));
  ends.second = Fd();
  channel_ = std::move(ends.first);
  channel_.Send(command_).IgnoreError();  // If it is dead, reaping will say why.
  stage_ = Stage::kRunning;
  return absl::OkStatus();
}

v1::ExportResult Exporter::Reap() {
  const int status = node_.launcher.Reap(pid_);
  stage_ = Stage::kIdle;
  v1::ExportResult result;
  if (channel_.Poll(result).value_or(LineChannel::Got::kClosed) != LineChannel::Got::kMessage)
    result.set_message(absl::StrCat("The export ", DescribeExit(status), "."));
  return result;
}

void Exporter::End(v1::ExportResult result) {
  result.set_id(command_.task().id());
  result.set_number(command_.task().number());
  v1::Report report;
  *report.mutable_exported() = std::move(result);
  node_.link.Send(std::move(report));
}

void Exporter::Fail(const absl::Status& why) {
  v1::ExportResult result;
  result.set_message(AsUtf8(absl::StrCat(absl::StripSuffix(why.message(), "."), ".")));
  End(std::move(result));
}

}  // namespace ballast
