// `ballast show`: a job, and in plain words how each attempt ended.
#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/proto_json.h"
#include "common/records.h"
#include "common/units.h"

namespace ballast {
namespace {

void PrintIndented(const std::string& text) {
  if (!text.empty()) Print("  ", absl::StrReplaceAll(text, {{"\n", "\n    "}}));
}

void PrintAttempt(const v1::Attempt& attempt) {
  const bool ended = attempt.has_end_time();
  const absl::Time end = ended ? FromProto(attempt.end_time()) : absl::Now();
  Print("\nAttempt ", attempt.number(), ": ",
        ended ? v1::Attempt::Cause_Name(attempt.cause()) : "running", ", step ",
        attempt.start_step(), " to ", attempt.end_step(), ", ",
        FormatSpan(end - FromProto(attempt.start_time())), " from ",
        FormatTime(attempt.start_time()));
  const v1::Attempt::Rank& fullest =
      *std::ranges::max_element(attempt.ranks(), {}, &v1::Attempt::Rank::peak_memory_bytes);
  std::string layout =
      absl::StrCat(Count(attempt.ranks_size(), fullest.device() == "cpu" ? "CPU rank" : "GPU"),
                   " on ", NameNodes(attempt));
  if (attempt.micro_batch_size() > 0) {
    absl::StrAppend(&layout, ", micro-batch ", attempt.micro_batch_size(), ", ", attempt.sharding(),
                    " sharding", attempt.recompute_activations() ? ", recomputed activations" : "");
  }
  if (attempt.evaluation_micro_batch_size() != attempt.micro_batch_size()) {
    absl::StrAppend(&layout, ", evaluating ", attempt.evaluation_micro_batch_size(), " at a time");
  }
  if (fullest.peak_memory_bytes() > 0) {
    absl::StrAppend(&layout, ", at most ", FormatBytes(fullest.peak_memory_bytes()), " a rank");
  }
  PrintIndented(layout + ".");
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
  PrintIndented(job.state_reason());
  Print("\nSubmitted  ", FormatTime(job.create_time()), " by ", job.user());
  if (job.has_end_time()) Print("Ended      ", FormatTime(job.end_time()));
  Print("Model      ", job.spec().model().path(), job.model_revision().empty() ? "" : " at ",
        job.model_revision());
  Print("Steps      ", job.step(), " of ", job.total_steps(), " in ",
        job.spec().training().precision(), "; ", Count(job.overflows(), "overflow"), ", ",
        job.skipped_steps(), " skipped, ", job.widened_steps(), " widened");
  Print("Goodput    ", absl::StrFormat("%.0f%%", 100 * job.goodput()), ", with ",
        Count(job.restarts(), "restart"));
  Print("Folder     ", job.folder(), " (", FormatBytes(job.stored_bytes()), " of checkpoints)");
  std::ranges::for_each(job.attempts(), PrintAttempt);
  return absl::OkStatus();
}

}  // namespace ballast
