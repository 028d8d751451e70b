// `ballast check`: prepares a job here, as an agent would, and says what it would do.
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "ballast/v1/plan.pb.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/transfer_progress.h"
#include "common/base/proto_json.h"
#include "common/base/suggest.h"
#include "common/base/units.h"
#include "common/checkpoint/script_checkpoint.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"
#include "common/job/command_job.h"
#include "common/job/description.h"
#include "common/job/memory_advice.h"
#include "common/job/spec.h"
#include "common/job_file/job_file.h"
#include "common/machine/cards.h"
#include "common/machine/gpus.h"
#include "common/machine/machine.h"
#include "common/remote/s3_inputs.h"
#include "common/remote/s3_store.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

absl::StatusOr<v1::CheckResult> Plan(const v1::PlanRequest& request) {
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  ASSIGN_OR_RETURN(const pid_t pid, Spawn({.arguments = {SiblingProgram("ballast-plan")},
                                           .descriptors = {{kChannelFd, ends.second.get()}}}));
  ends.second = Fd();
  ends.first.Send(request).IgnoreError();
  v1::PlanReport report;
  while (ends.first.Receive(report).value_or(LineChannel::Got::kClosed) ==
             LineChannel::Got::kMessage &&
         report.has_progress()) {
    WriteLine(stderr, report.progress());
  }
  ends.first = LineChannel(Fd());  // It may still be writing a line that was too long.
  const int status = WaitFor(pid);
  if (report.has_check()) return report.check();
  if (report.has_invalid()) return Invalid(report.invalid());
  return absl::InternalError(absl::StrCat("ballast-plan ", DescribeExit(status), "."));
}

std::string Describe(const v1::TokenSet& set) {
  return absl::StrCat(Grouped(set.rows()), set.rows() == 1 ? " row, " : " rows, ",
                      Grouped(set.tokens()), " tokens, ", Grouped(set.target_tokens()),
                      " of them targets; the longest row has ", Grouped(set.longest_row()));
}

std::string Of(int64_t budget) { return budget > 0 ? ", of " + FormatBytes(budget) : ""; }

void PrintMemory(const v1::CheckResult& result) {
  Print("Memory      about ", FormatBytes(result.memory_per_rank_bytes()), " per rank",
        Of(result.memory_budget_bytes()));
  if (result.host_memory_per_rank_bytes() > 0) {
    Print("Offloaded   about ", FormatBytes(result.host_memory_per_rank_bytes()),
          " of host memory per rank", Of(result.host_memory_budget_bytes()));
  }
  if (!result.has_fits()) return;
  const std::string where = result.has_card() ? " on the " + result.card().name() : "";
  if (!result.fits()) {
    const std::string remedies =
        DescribeRemedies(result.remedies(), result.memory_budget_bytes(), /*exists=*/false);
    Print("Fits        no", where, ". ", absl::StrReplaceAll(remedies, {{"\n", "\n            "}}));
    return;
  }
  const v1::TrainingSpec& training = result.spec().training();
  Print("Fits        yes", where, ", starting with micro-batch ", training.micro_batch_size(), ", ",
        training.sharding(), " sharding",
        training.recompute_activations() ? ", recomputed activations" : "", " and offload ",
        training.offload());
}

absl::Status SetMachine(const Arguments& arguments, v1::PlanRequest& request) {
  if (arguments.card.empty() && arguments.host_memory.empty()) return absl::OkStatus();
  if (IsCommand(request.spec())) {
    return Invalid(
        "--card and --host-memory size Ballast's own trainer, and this job has a command.");
  }
  if (!arguments.card.empty()) {
    const absl::StatusOr<v1::Gpu> card = FindCard(arguments.card);
    RETURN_IF_ERROR(Within("--card", card.status()));
    *request.mutable_card() = *card;
  }
  if (!arguments.host_memory.empty()) {
    const absl::StatusOr<int64_t> bytes = ParseBytes(arguments.host_memory);
    RETURN_IF_ERROR(Within("--host-memory", bytes.status()));
    request.set_host_memory_bytes(*bytes);
  }
  return absl::OkStatus();
}

void PrintResult(const v1::CheckResult& result) {
  v1::Job job;
  *job.mutable_spec() = result.spec();
  for (const auto& [heading, text] : DescribeTraining(job))
    Print(absl::StrFormat("%-12s", heading), Hanging(text, std::string(12, ' ')));
  Print("Engine      ", result.spec().training().engine(), ". ", result.engine_reason());
  Print("Parameters  ", Grouped(result.parameters()), ", of which ",
        Grouped(result.trainable_parameters()), " are trained");
  Print("Training    ", Describe(result.train()));
  if (result.has_validation()) Print("Validation  ", Describe(result.validation()));
  Print("Steps       ", Grouped(result.total_steps()), ", of about ",
        Grouped(result.tokens_per_step()), " tokens each");
  PrintMemory(result);
  Print("Checkpoint  ", FormatBytes(result.checkpoint_bytes()));
  if (result.snapshot_bytes() == 0) {
    Print("Snapshots   off. ", CostOfNoSnapshots(result.spec().checkpoint()));
  } else {
    Print("Snapshots   ", FormatBytes(result.snapshot_bytes()), " of host memory",
          Of(result.snapshot_budget_bytes()),
          result.host_memory_per_rank_bytes() > 0 ? "; half is the offloaded state itself" : "");
  }
  for (const std::string& warning : result.warnings()) Print("\nWarning: ", warning);
  Print("\nThe first row, with its targets in «»:\n  ", Hanging(Marked(result.sample()), "  "));
}

// Of the service that is up, or else of the one that would start here.
void WarnOfTooFewSlots(Client& client, const v1::JobSpec& spec, v1::CheckResult& result) {
  const std::string& device = spec.resources().device();
  int cpu_slots = 0;
  int gpus = 0;
  if (client.is_local() && !IsLocked(Home::Find().lock())) {
    cpu_slots = DefaultCpuSlots();
    if (device != "cpu") gpus = FindGpus().gpus_size();
  } else if (!client.Probe().ok() || !client
                                          .List(&Client::Stub::ListNodes, v1::ListNodesRequest(),
                                                [&](const auto& page) {
                                                  for (const v1::Node& node : page.nodes()) {
                                                    cpu_slots += node.cpu_slots();
                                                    gpus += node.gpus_size();
                                                  }
                                                  return true;
                                                })
                                          .ok()) {
    return;
  }
  const bool on_gpus = device == "cuda" || (device == "auto" && gpus > 0);
  if (MinRanks(spec) <= (on_gpus ? gpus : cpu_slots) || result.has_card()) return;
  result.add_warnings(absl::StrCat("It needs ", Count(MinRanks(spec), "rank"),
                                   ", and there are only ",
                                   on_gpus ? Count(gpus, "GPU") : Count(cpu_slots, "CPU slot"),
                                   ", so it would wait for more nodes."));
}

// An interpreter's script is only an argument, so nothing else looks for it.
void WarnOfMissingScript(const v1::JobSpec& spec, v1::CheckResult& result) {
  const auto script =
      std::ranges::find_if(spec.command() | std::views::drop(1),
                           [](const std::string& word) { return !word.starts_with('-'); });
  if (script == spec.command().end() || absl::StrContains(*script, ' ') ||
      !(script->ends_with(".py") || script->ends_with(".sh")))
    return;
  const Path file = (Path(spec.workdir()) / *script).lexically_normal();
  if (Exists(file)) return;
  const std::string advice =
      Suggest(file.filename().native(),
              LocalStore().Names(file.parent_path()).value_or(std::vector<std::string>()));
  result.add_warnings(absl::StrCat("command: there is no file ", file.native(), ".",
                                   advice.ends_with('?') ? " " + advice : ""));
}

// A job that is yet to end has no model to size, but has the shape of the one that it began with.
absl::Status TakeShapeOfOtherJob(Client& client, v1::ModelSpec& model) {
  while (model.has_job()) {
    ASSIGN_OR_RETURN(const v1::Job other, client.GetJob(model.job()));
    if (IsCommand(other.spec()))
      return Invalid("model.job: ", other.id(), " runs a command, and so has no model.");
    v1::ModelSpec theirs = other.spec().model();
    theirs.clear_lora();
    theirs.clear_adapter();
    theirs.clear_quantize();
    model.clear_job();
    model.MergeFrom(theirs);
  }
  return absl::OkStatus();
}

// Of a sweep, its first trial.
absl::StatusOr<v1::JobSpec> LoadSpec(const Arguments& arguments) {
  const absl::StatusOr<v1::CreateSweepRequest> sweep =
      LoadSweepFile(arguments.file, arguments.overrides);
  if (absl::IsNotFound(sweep.status())) return LoadJobFile(arguments.file, arguments.overrides);
  RETURN_IF_ERROR(sweep.status());
  WriteLine(stderr,
            absl::StrCat("This is the first of the sweep's ", Count(sweep->trials_size(), "trial"),
                         ": ", Pairs(sweep->trials(0).settings()), "."));
  return sweep->trials(0).spec();
}

void PrintSpec(const v1::JobSpec& spec) {
  Print("\nThe job file, with its defaults:\n\n", SpecAsYaml(spec));
}

// Only the command itself knows what it would do, so this is whether it could start here.
absl::Status CheckCommand(Client& client, const v1::JobSpec& spec, bool json) {
  ASSIGN_OR_RETURN(const Path program,
                   FindProgram(spec, spec.workdir(), WithoutDev(OwnEnvironment())));
  if (spec.checkpoint().has_resume_from()) RETURN_IF_ERROR(OpenScriptSource(spec).status());
  v1::CheckResult result;
  *result.mutable_spec() = spec;
  WarnOfMissingScript(spec, result);
  WarnOfTooFewSlots(client, spec, result);
  if (json) {
    Print(ToJson(result));
    return absl::OkStatus();
  }
  Print("Program     ", program.lexically_normal().native(), " here; each node looks for its own");
  for (const std::string& warning : result.warnings()) Print("\nWarning: ", warning);
  PrintSpec(spec);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckJob(Client& client, const Arguments& arguments) {
  v1::PlanRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), LoadSpec(arguments));
  if (request.spec().model().has_job())
    RETURN_IF_ERROR(TakeShapeOfOtherJob(client, *request.mutable_spec()->mutable_model()));
  RETURN_IF_ERROR(SetMachine(arguments, request));
  // With this machine's credentials, and only for the length of the check.
  const Path fetched = Home::Find().folder / absl::StrCat("check-", getpid());
  const absl::Cleanup remove = [&] { LocalStore().Delete(fetched).IgnoreError(); };
  for (const InputField& field : InputFieldsOf(*request.mutable_spec())) {
    if (!IsS3(*field.path)) continue;
    RETURN_IF_ERROR(Home::Find().Make());
    TransferProgress progress("Downloading " + *field.path, 0);
    RETURN_IF_ERROR(FetchS3Input(
        StoreOf(*field.path), field, fetched, [](int64_t) { return absl::OkStatus(); },
        progress.Metering()));
  }
  if (IsCommand(request.spec())) return CheckCommand(client, request.spec(), arguments.json);
  // The local server's cache, so that a run after the check finds its data ready.
  RETURN_IF_ERROR(Home::Find().Make());
  request.set_cache_folder(CacheFolder(Home::Find().storage()));
  request.set_check_only(true);
  ASSIGN_OR_RETURN(v1::CheckResult result, Plan(request));
  for (const InputField& field : InputFieldsOf(*result.mutable_spec())) {
    if (IsWithin(*field.path, fetched.native()))
      *field.path = absl::StrCat(kS3Scheme, field.path->substr(fetched.native().size() + 1));
  }
  WarnOfTooFewSlots(client, request.spec(), result);
  arguments.json ? Print(ToJson(result)) : PrintResult(result);
  if (!arguments.json) PrintSpec(result.spec());
  return absl::OkStatus();
}

}  // namespace ballast
