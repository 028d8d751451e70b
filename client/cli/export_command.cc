// `ballast export`: chooses the checkpoint, and has ballast-trainer convert it here.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands.h"
#include "client/cli/download.h"
#include "client/cli/model_card.h"
#include "client/cli/output.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"

namespace ballast {
namespace {

namespace fs = std::filesystem;

std::string HowToMakeAgain(const v1::Job& job, int step) {
  if (!AbilitiesOf(job.spec()).has_fixed_inputs || step < 1 || step > job.step()) return "";
  return absl::StrFormat(
      " `ballast fork %s --step %d --set training.steps=%d` makes step %d again.", job.id(), step,
      step, step);
}

absl::StatusOr<v1::Checkpoint> Choose(const v1::Job& job, std::vector<v1::Checkpoint> all,
                                      const Arguments& arguments) {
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
      ".", HowToMakeAgain(job, arguments.step.value_or(0)));
}

// A step that was better may not have been kept.
absl::Status CheckIsBest(const v1::Job& job, const v1::Checkpoint& chosen) {
  const v1::Results& results = job.results();
  if (!results.has_best_validation_loss() ||
      results.best_validation_loss() >= chosen.validation_loss())
    return absl::OkStatus();
  return Invalid(absl::StrFormat(
      "--best: step %d had the lowest validation loss, %.4f, and has no checkpoint "
      "(checkpoint.keep_best is %d). The best that has one is --step %d, with %.4f.%s",
      results.best_step(), results.best_validation_loss(), job.spec().checkpoint().keep_best(),
      chosen.step(), chosen.validation_loss(), HowToMakeAgain(job, results.best_step())));
}

// Only the command knows what its files mean, so they are fetched as they are.
absl::Status ExportFiles(Client& client, const v1::Job& job, const Arguments& arguments,
                         const Path& draft) {
  if (arguments.merge) return Invalid("--merge is for LoRA, and ", job.id(), " ran a command.");
  if (arguments.format == "gguf")
    return Invalid("--format gguf is for Ballast's own trainer, and ", job.id(), " ran a command.");
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, FetchCheckpoints(client, job.id()));
  std::optional<v1::Checkpoint> checkpoint;
  if (!all.empty() || arguments.step || arguments.best) {
    ASSIGN_OR_RETURN(checkpoint, Choose(job, all, arguments));
  }
  if (arguments.best) RETURN_IF_ERROR(CheckIsBest(job, *checkpoint));
  RETURN_IF_ERROR(FetchCommandFiles(client, job, checkpoint, draft));
  if (rename(draft.c_str(), arguments.folder.c_str()) != 0) return Errno(arguments.folder);
  Print("Wrote the lasting folder",
        checkpoint ? absl::StrCat(" and step ", checkpoint->step()) : "", " of ", job.id(), " to ",
        arguments.folder, ".");
  return absl::OkStatus();
}

absl::Status RunToEnd(const std::vector<std::string>& words) {
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({.arguments = words}));
  const int status = WaitFor(pid);
  if (status == 0) return absl::OkStatus();
  // It has said why, unless a signal ended it.
  const std::string message = WIFEXITED(status)
                                  ? "Nothing was exported."
                                  : absl::StrCat("The export ", DescribeExit(status), ".");
  return WEXITSTATUS(status) == 2 ? Invalid(message) : absl::InternalError(message);
}

absl::StatusOr<std::string> CardFor(Client& client, const v1::Job& job,
                                    const v1::Checkpoint& checkpoint, ExportedModel model) {
  model.evaluation.set_step(checkpoint.step());
  if (checkpoint.has_validation_loss()) model.evaluation.set_loss(checkpoint.validation_loss());
  v1::ListRecordsRequest request;
  request.set_job_id(job.id());
  RETURN_IF_ERROR(client.List(&Client::Stub::ListEvaluations, request, [&](const auto& page) {
    for (const v1::Evaluation& each : page.evaluations()) {
      if (each.step() == 0 && job.results().has_baseline_validation_loss()) model.baseline = each;
      if (each.step() == checkpoint.step()) model.evaluation = each;
    }
    return true;
  }));
  return ModelCard(job, model);
}

absl::Status CheckFlags(const v1::Job& job, const Arguments& arguments, bool has_adapter,
                        bool is_whole) {
  if (arguments.merge && !has_adapter)
    return Invalid("--merge is for LoRA, and ", job.id(), " trained the whole model.");
  if (!arguments.merge_base.empty() && !(has_adapter && is_whole))
    return Invalid("--merge-base requires --merge.");
  if (arguments.dtype == "q8_0" && arguments.format != "gguf")
    return Invalid("--dtype q8_0 requires --format gguf.");
  if (job.spec().model().trust_remote_code() && is_whole && !arguments.trust_remote_code) {
    return Invalid("This export would run the code in ", job.spec().model().path(),
                   " here. Add --trust-remote-code to allow that.");
  }
  // Before the long part.
  return arguments.format == "gguf" ? RunToEnd({SiblingProgram("ballast-integration"), "gguf"})
                                    : absl::OkStatus();
}

absl::Status MoveTo(const Path& from, const Path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? SyncFolder(to.parent_path()) : Errno(to.native());
}

}  // namespace

absl::Status ExportModel(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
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
  // Beside it, where there is room for as much.
  const Path scratch = absl::StrCat(target.native(), ".download-", getpid());
  const absl::Cleanup remove = [&] { fs::remove_all(scratch, ignored); };
  if (!AbilitiesOf(job.spec()).exports) return ExportFiles(client, job, arguments, scratch);

  const bool has_adapter = job.spec().model().has_lora() || job.spec().model().has_adapter();
  const bool is_whole = !has_adapter || arguments.merge || is_gguf;
  RETURN_IF_ERROR(CheckFlags(job, arguments, has_adapter, is_whole));
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> all, FetchCheckpoints(client, job.id()));
  ASSIGN_OR_RETURN(const v1::Checkpoint checkpoint, Choose(job, all, arguments));
  if (arguments.best) RETURN_IF_ERROR(CheckIsBest(job, checkpoint));
  ASSIGN_OR_RETURN(
      const std::string card,
      CardFor(client, job, checkpoint,
              {.evaluation = {}, .baseline = {}, .is_adapter = !is_whole, .is_gguf = is_gguf}));
  ASSIGN_OR_RETURN(const Path source, FetchForExport(client, job, checkpoint, is_whole, scratch));

  Path made = scratch / "model";
  const std::string merged = arguments.merge_base.empty() ? "merged" : arguments.merge_base;
  RETURN_IF_ERROR(RunToEnd({TrainerProgram(), "export", source, made,
                            arguments.dtype == "q8_0" ? "fp32" : arguments.dtype,
                            has_adapter && is_whole ? merged : "plain"}));
  if (is_gguf) {
    const Path weights = std::exchange(made, scratch / "gguf");
    RETURN_IF_ERROR(MakeFolders(made));
    RETURN_IF_ERROR(RunToEnd({SiblingProgram("ballast-integration"), "gguf", weights,
                              made / "model.gguf", arguments.dtype, job.name()}));
  }
  RETURN_IF_ERROR(PublishFile(is_file ? card_file : made / "README.md", card));
  RETURN_IF_ERROR(MoveTo(is_file ? made / "model.gguf" : made, target));
  Print("Wrote step ", checkpoint.step(), " of ", job.id(), " to ", arguments.folder,
        is_gguf && !is_file ? "/model.gguf" : "",
        arguments.dtype == "auto" ? "" : " in " + arguments.dtype,
        is_whole ? "." : ", as a PEFT adapter.");
  return absl::OkStatus();
}

}  // namespace ballast
