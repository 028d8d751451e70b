// `ballast export`: chooses the checkpoint, and has ballast-trainer convert it here.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/download.h"
#include "client/cli/output.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<v1::Checkpoint> Choose(std::vector<v1::Checkpoint> all, const Arguments& arguments) {
  std::erase_if(all, [](const auto& each) { return each.state() != v1::Checkpoint::COMMITTED; });
  if (all.empty()) return Invalid(arguments.id, " has no checkpoint to export.");
  if (arguments.best) {
    std::erase_if(all, [](const auto& each) { return !each.has_validation_loss(); });
    if (all.empty()) return Invalid("--best: no checkpoint of ", arguments.id, " was evaluated.");
    return std::ranges::min(all, {}, &v1::Checkpoint::validation_loss);
  }
  const auto found =
      std::ranges::find(all, arguments.step.value_or(all.back().step()), &v1::Checkpoint::step);
  if (found != all.end()) return *found;
  return Invalid(
      "--step: ", arguments.id, " has checkpoints only of step ",
      absl::StrJoin(all, ", ",
                    [](std::string* out, const auto& each) { absl::StrAppend(out, each.step()); }),
      ".");
}

// A step that was better may not have been kept.
absl::Status CheckIsBest(Client& client, const v1::Job& job, const v1::Checkpoint& chosen) {
  v1::ListRecordsRequest request;
  request.set_job_id(job.id());
  v1::Step best;
  best.set_validation_loss(chosen.validation_loss());
  RETURN_IF_ERROR(client.List(&Client::Stub::ListSteps, request, [&](const auto& page) {
    for (const v1::Step& row : page.steps()) {
      const bool counts = row.has_validation_loss() && row.step() > job.validation_changed_step();
      if (counts && row.validation_loss() < best.validation_loss()) best = row;
    }
    return true;
  }));
  if (best.step() == 0) return absl::OkStatus();
  return Invalid(absl::StrFormat(
      "--best: step %d had the lowest validation loss, %.4f, and has no checkpoint "
      "(checkpoint.keep_best is %d). The best that has one is --step %d, with %.4f.",
      best.step(), best.validation_loss(), job.spec().checkpoint().keep_best(), chosen.step(),
      chosen.validation_loss()));
}

// Only the command knows what its files mean, so they are fetched as they are.
absl::Status ExportFiles(Client& client, const v1::Job& job, const Arguments& arguments,
                         const Path& draft) {
  if (arguments.merge) return Invalid("--merge is for LoRA, and ", job.id(), " ran a command.");
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, FetchCheckpoints(client, job.id()));
  std::optional<v1::Checkpoint> checkpoint;
  if (!all.empty() || arguments.step || arguments.best) {
    ASSIGN_OR_RETURN(checkpoint, Choose(all, arguments));
  }
  if (arguments.best) RETURN_IF_ERROR(CheckIsBest(client, job, *checkpoint));
  RETURN_IF_ERROR(FetchCommandFiles(client, job, checkpoint, draft));
  if (rename(draft.c_str(), arguments.folder.c_str()) != 0) return Errno(arguments.folder);
  Print("Wrote the lasting folder",
        checkpoint ? absl::StrCat(" and step ", checkpoint->step()) : "", " of ", job.id(), " to ",
        arguments.folder, ".");
  return absl::OkStatus();
}

}  // namespace

absl::Status ExportModel(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
  std::error_code ignored;
  const Path folder =
      (fs::absolute(arguments.folder, ignored) / "").lexically_normal().parent_path();
  if (Exists(folder) && !(fs::is_directory(folder, ignored) && fs::is_empty(folder, ignored))) {
    return Invalid(folder.native(), " exists and is not an empty folder. Choose another.");
  }
  // Beside it, where there is room for as much.
  const Path scratch = absl::StrCat(folder.native(), ".download-", getpid());
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  if (!AbilitiesOf(job.spec()).exports) return ExportFiles(client, job, arguments, scratch);
  const bool has_adapter = job.spec().model().has_lora() || job.spec().model().has_adapter();
  if (arguments.merge && !has_adapter) {
    return Invalid("--merge is for LoRA, and ", job.id(), " trained the whole model.");
  }
  if (job.spec().model().trust_remote_code() && (!has_adapter || arguments.merge) &&
      !arguments.trust_remote_code) {
    return Invalid("This export would run the code in ", job.spec().model().path(),
                   " here. Add --trust-remote-code to allow that.");
  }
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, FetchCheckpoints(client, job.id()));
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, Choose(all, arguments));
  if (arguments.best) RETURN_IF_ERROR(CheckIsBest(client, job, checkpoint));
  ASSIGN_OR_RETURN(const Path source, FetchForExport(client, job, checkpoint,
                                                     !has_adapter || arguments.merge, scratch));
  const std::string merged = arguments.merge_base.empty() ? "merged" : arguments.merge_base;
  ASSIGN_OR_RETURN(const pid_t pid,
                   Spawn({.arguments = {TrainerProgram(), "export", source, arguments.folder,
                                        arguments.dtype, arguments.merge ? merged : "plain"}}));
  if (const int status = WaitFor(pid); status != 0) {
    // It has said why, unless a signal ended it.
    const std::string message = WIFEXITED(status)
                                    ? "Nothing was exported."
                                    : absl::StrCat("The export ", DescribeExit(status), ".");
    return WEXITSTATUS(status) == 2 ? Invalid(message) : absl::InternalError(message);
  }
  Print("Wrote step ", checkpoint.step(), " of ", job.id(), " to ", arguments.folder, " in ",
        arguments.dtype, has_adapter && !arguments.merge ? ", as a PEFT adapter." : ".");
  return absl::OkStatus();
}

}  // namespace ballast
