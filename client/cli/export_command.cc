// `ballast export`: converts a checkpoint here, and overwrites nothing.
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "client/cli/commands.h"
#include "client/cli/conversion.h"
#include "client/cli/output.h"
#include "common/export/export_task.h"
#include "common/job/abilities.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<v1::ExportTask> TaskFor(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(v1::Job job, client.GetJob(arguments.id));
  ASSIGN_OR_RETURN(std::vector<v1::Checkpoint> checkpoints, FetchCheckpoints(client, job.id()));
  std::map<int, v1::Evaluation> evaluations;
  v1::ListRecordsRequest request;
  request.set_job_id(job.id());
  RETURN_IF_ERROR(client.List(&Client::Stub::ListEvaluations, request, [&](const auto& page) {
    for (const v1::Evaluation& each : page.evaluations()) evaluations[each.step()] = each;
    return true;
  }));
  v1::ExportOptions options;
  if (arguments.step) options.set_step(*arguments.step);
  options.set_best(arguments.best);
  options.set_format(arguments.format);
  options.set_dtype(arguments.dtype);
  options.set_merge(arguments.merge);
  options.set_merge_base(arguments.merge_base);
  return PlanExport(std::move(job), std::move(checkpoints), options, [&](int step) {
    return evaluations.contains(step) ? std::optional(evaluations.at(step)) : std::nullopt;
  });
}

std::string Describe(const v1::ExportTask& task, const std::string& where) {
  const v1::Job& job = task.job();
  const v1::ExportOptions& options = task.options();
  if (!AbilitiesOf(job.spec()).exports) {
    return absl::StrCat("the lasting folder",
                        options.has_step() ? absl::StrCat(" and step ", options.step()) : "",
                        " of ", job.id(), " to ", where);
  }
  return absl::StrCat("step ", options.step(), " of ", job.id(), " to ", where,
                      options.dtype() == "auto" ? "" : " in " + options.dtype(),
                      IsWholeModel(job, options) ? "" : ", as a PEFT adapter");
}

absl::Status MoveTo(const Path& from, const Path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? SyncFolder(to.parent_path()) : Errno(to.native());
}

}  // namespace

absl::Status ExportModel(Client& client, const Arguments& arguments) {
  std::error_code ignored;
  const Path target = fs::weakly_canonical(
      (fs::absolute(arguments.folder, ignored) / "").lexically_normal().parent_path(), ignored);
  const bool is_gguf = arguments.format == "gguf";
  const bool is_file = is_gguf && target.extension() == ".gguf";
  const Path card_file = is_file ? Path(target).replace_extension(".md") : Path();
  if (Exists(target) &&
      (is_file || !fs::is_directory(target, ignored) || !fs::is_empty(target, ignored))) {
    return Invalid(target.native(), " exists and is not an empty folder. Choose another.");
  }
  if (is_file && Exists(card_file))
    return Invalid(card_file.native(),
                   ", where the model card would go, exists. Choose another name.");
  ASSIGN_OR_RETURN(const v1::ExportTask task, TaskFor(client, arguments));
  const v1::ModelSpec& model = task.job().spec().model();
  if (model.trust_remote_code() && IsWholeModel(task.job(), task.options()) &&
      !arguments.trust_remote_code) {
    return Invalid("This export would run the code in ", model.path(),
                   " here. Add --trust-remote-code to allow that.");
  }
  // Beside it, where there is room for as much.
  const Path scratch = absl::StrCat(target.native(), ".download-", getpid());
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  ASSIGN_OR_RETURN(const Path made, Convert(client, task, scratch));
  if (is_file) RETURN_IF_ERROR(MoveTo(made / kModelCardName, card_file));
  RETURN_IF_ERROR(MoveTo(is_file ? made / kGgufName : made, target));
  const std::string inside = is_gguf && !is_file ? absl::StrCat("/", kGgufName) : "";
  Print("Wrote ", Describe(task, arguments.folder + inside), ".");
  return absl::OkStatus();
}

}  // namespace ballast
