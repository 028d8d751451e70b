#include "client/cli/conversion.h"

#include <sys/wait.h>

#include "client/cli/download.h"
#include "common/export/export_task.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"

namespace ballast {

absl::Status RunConverter(const std::vector<std::string>& words, const Redirections& output) {
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({.arguments = words, .descriptors = output}));
  const int status = WaitFor(pid);
  if (status == 0) return absl::OkStatus();
  // It has said why, unless a signal ended it.
  const std::string message = WIFEXITED(status)
                                  ? "Nothing was exported."
                                  : absl::StrCat("The export ", DescribeExit(status), ".");
  return WEXITSTATUS(status) == 2 ? Invalid(message) : absl::InternalError(message);
}

absl::StatusOr<Path> Convert(Client& client, const v1::ExportTask& task, const Path& scratch,
                             const Redirections& output) {
  const v1::Job& job = task.job();
  const v1::ExportOptions& options = task.options();
  Path made = scratch / "model";
  // Only the command knows what its files mean, so they are fetched as they are.
  if (!AbilitiesOf(job.spec()).exports) {
    RETURN_IF_ERROR(FetchCommandFiles(
        client, job, task.has_checkpoint() ? std::optional(task.checkpoint()) : std::nullopt,
        made));
    return made;
  }
  const Path integration = SiblingProgram("ballast-integration");
  // Before the long part.
  if (IsGguf(options)) RETURN_IF_ERROR(RunConverter({integration, "gguf"}, output));
  const bool is_whole = IsWholeModel(job, options);
  ASSIGN_OR_RETURN(const Path source,
                   FetchForExport(client, job, task.checkpoint(), is_whole, scratch));
  const std::string merged = options.merge_base().empty() ? "merged" : options.merge_base();
  RETURN_IF_ERROR(RunConverter({TrainerProgram(), "export", source, made,
                                options.dtype() == "q8_0" ? "fp32" : options.dtype(),
                                HasAdapter(job) && is_whole ? merged : "plain"},
                               output));
  if (IsGguf(options)) {
    const Path weights = std::exchange(made, scratch / "gguf");
    RETURN_IF_ERROR(MakeFolders(made));
    RETURN_IF_ERROR(RunConverter(
        {integration, "gguf", weights, made / kGgufName, options.dtype(), job.name()}, output));
  }
  RETURN_IF_ERROR(PublishFile(made / kModelCardName, task.model_card()));
  return made;
}

}  // namespace ballast
