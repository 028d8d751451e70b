// `ballast show`: a job, and in plain words how each attempt ended.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/checkpoint/snapshot_slot.h"
#include "common/job/abilities.h"
#include "common/job/command_job.h"
#include "common/job/description.h"
#include "common/job/records.h"
#include "common/job/results.h"
#include "common/job/spec_fields.h"

namespace ballast {
namespace {

void PrintIndented(const std::string& text) {
  if (!text.empty()) Print("  ", absl::StrReplaceAll(text, {{"\n", "\n    "}}));
}

void PrintFact(std::string_view heading, const std::string& text) {
  if (!text.empty()) Print(absl::StrFormat("%-11s", heading), Hanging(text, std::string(11, ' ')));
}

void PrintRelations(const v1::Job& job) {
  PrintFact("Labels", Pairs(job.spec().labels()));
  PrintFact("Sweep", job.sweep());
  PrintFact("After", job.spec().after());
  PrintFact(
      "Fork of",
      absl::StrJoin(job.lineage(), ",\na fork of ", [](std::string* out, const v1::Ancestor& each) {
        absl::StrAppend(out, each.id(), " (", each.name(), ") at step ", each.step());
      }));
  PrintFact("Changed",
            absl::StrJoin(job.changes(), "\n", [](std::string* out, const v1::Change& each) {
              absl::StrAppend(out, "after step ", each.step(), ": ", DescribeChange(each));
            }));
  PrintFact("Trackers",
            absl::StrJoin(std::map(job.tracker_runs().begin(), job.tracker_runs().end()), "\n",
                          absl::PairFormatter(": ")));
}

absl::Status PrintNewestEvaluation(Client& client, const v1::Job& job) {
  v1::ListRecordsRequest request;
  request.set_job_id(job.id());
  request.set_newest(1);
  ASSIGN_OR_RETURN(const auto page, client.Call(&Client::Stub::ListEvaluations, request));
  for (const v1::Evaluation& each : page.evaluations()) {
    if (each.samples().empty() && each.source_losses().empty()) continue;
    Print("\nAt step ", each.step(), " (`ballast evaluations` has all):");
    PrintDetails(each);
  }
  return absl::OkStatus();
}

// Quoted as a shell would need it.
void AppendWord(std::string* out, const std::string& word) {
  const bool plain =
      !word.empty() && word.find_first_of(" \t\n!\"#$&'()*;<>?[\\]`{|}~") == std::string::npos;
  *out += plain ? word : "'" + absl::StrReplaceAll(word, {{"'", "'\\''"}}) + "'";
}

void PrintWork(const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  if (AbilitiesOf(spec).runs_user_code) {
    Print("Command    ", absl::StrJoin(spec.command(), " ", AppendWord));
    Print("Workdir    ", WorkdirOf(spec, job.folder()).native());
  } else {
    for (const auto& [heading, text] : DescribeTraining(job)) PrintFact(heading, text);
    if (!job.engine().empty()) Print("Engine     ", job.engine(), ". ", job.engine_reason());
  }
  if (!HasSteps(job)) {
    Print("Restarts   ", job.restarts());
    return;
  }
  Print("Steps      ", StepsOf(job, " of "), spec.training().has_precision() ? " in " : "",
        DescribePrecision(job), "; ", Count(job.overflows(), "overflow"), ", ", job.skipped_steps(),
        " skipped, ", job.widened_steps(), " widened");
  Print("Goodput    ", absl::StrFormat("%.0f%%", 100 * job.goodput()), ", with ",
        Count(job.restarts(), "restart"));
}

std::string Describe(const v1::SafeState& state, std::string_view where) {
  const absl::Duration age = absl::Trunc(absl::Now() - FromProto(state.time()), absl::Seconds(1));
  return absl::StrCat("step ", state.step(), " ", where, ", ",
                      FormatSpan(std::max(age, absl::ZeroDuration())), " old");
}

void PrintSafeStates(const v1::Job& job) {
  if (IsStopped(job.state()) || job.step() == 0) return;
  Print("Safe       ",
        job.has_checkpointed() ? Describe(job.checkpointed(), "in the storage")
                               : "nothing in the storage yet",
        job.has_copied() ? "; " + Describe(job.copied(), "on two nodes") : "");
  PrintIndented(job.save_error());
}

void PrintAttempt(const v1::Job& job, const v1::Attempt& attempt) {
  const bool ended = attempt.has_end_time();
  const absl::Time end = ended ? FromProto(attempt.end_time()) : absl::Now();
  const std::string steps =
      absl::StrCat(", step ", attempt.start_step(), " to ", attempt.end_step());
  Print("\nAttempt ", attempt.number(), ": ",
        ended ? v1::Attempt::Cause_Name(attempt.cause()) : "running",
        !HasSteps(job) && attempt.end_step() == 0 ? "" : steps, ", ",
        FormatSpan(end - FromProto(attempt.start_time())), " from ",
        FormatTime(attempt.start_time()));
  const v1::Attempt::Rank& fullest =
      *std::ranges::max_element(attempt.ranks(), {}, &v1::Attempt::Rank::peak_memory_bytes);
  std::string layout =
      absl::StrCat(Count(attempt.ranks_size(), fullest.device() == "cpu" ? "CPU rank" : "GPU"),
                   " on ", NameNodes(attempt));
  if (attempt.micro_batch_size() > 0) {
    absl::StrAppend(&layout, ", micro-batch ", attempt.micro_batch_size(),
                    attempt.sharding().empty() ? "" : ", " + attempt.sharding() + " sharding",
                    attempt.recompute_activations() ? ", recomputed activations" : "");
  }
  if (attempt.threads() > 1) absl::StrAppend(&layout, ", ", attempt.threads(), " threads a rank");
  if (!attempt.offload().empty() && attempt.offload() != "none") {
    absl::StrAppend(&layout, ", offload ", attempt.offload());
  }
  if (attempt.evaluation_micro_batch_size() != attempt.micro_batch_size()) {
    absl::StrAppend(&layout, ", evaluating ", attempt.evaluation_micro_batch_size(), " at a time");
  }
  if (fullest.peak_memory_bytes() > 0) {
    absl::StrAppend(&layout, ", at most ", FormatBytes(fullest.peak_memory_bytes()), " a rank");
  }
  PrintIndented(layout + ".");
  if (AbilitiesOf(job.spec()).resumes && !attempt.snapshots() &&
      attempt.end_step() > attempt.start_step()) {
    PrintIndented("No snapshots. " + CostOfNoSnapshots(job.spec().checkpoint()));
  }
  PrintIndented(attempt.detail());
  if (!attempt.last_lines().empty()) PrintIndented("Its log ends:\n" + attempt.last_lines());
  PrintIndented(attempt.action());
  if (attempt.lost_steps() > 0 || attempt.lost_seconds() > 0) {
    PrintIndented(absl::StrFormat("That cost %s and %.1f s.", Count(attempt.lost_steps(), "step"),
                                  attempt.lost_seconds()));
  }
}

}  // namespace

absl::Status ShowJob(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
  if (arguments.json) {
    Print(ToJson(job));
    return absl::OkStatus();
  }
  Print(job.id(), " (", job.name(), "): ", v1::Job::State_Name(job.state()));
  PrintIndented(job.activity().empty() ? job.state_reason() : job.activity());
  Print("");
  PrintFact("Results", DescribeResults(job.results()));
  Print("Submitted  ", FormatTime(job.create_time()), " by ", job.user());
  if (job.has_end_time()) Print("Ended      ", FormatTime(job.end_time()));
  PrintWork(job);
  PrintRelations(job);
  Print("Folder     ", job.folder(), " (", FormatBytes(job.stored_bytes()), " of checkpoints)");
  PrintSafeStates(job);
  RETURN_IF_ERROR(PrintNewestEvaluation(client, job));
  for (const v1::Attempt& attempt : job.attempts()) PrintAttempt(job, attempt);
  return absl::OkStatus();
}

}  // namespace ballast
