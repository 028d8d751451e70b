// The commands that print what a model read and what it said.
#include "absl/strings/str_format.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "common/base/proto_json.h"
#include "common/job/results.h"

namespace ballast {

void PrintDetails(const v1::Evaluation& evaluation) {
  for (const auto& [source, loss] :
       std::map(evaluation.source_losses().begin(), evaluation.source_losses().end())) {
    Print("  Validation loss on ", source, ": ", FormatLoss(true, loss));
  }
  for (const v1::Sample& sample : evaluation.samples()) {
    Print("  > ", Hanging(sample.prompt(), "    "));
    Print("    ", Hanging(sample.completion(), "    "), sample.truncated() ? "…" : "");
  }
}

absl::Status ListEvaluations(Client& client, const Arguments& arguments) {
  v1::ListRecordsRequest request;
  request.set_job_id(arguments.id);
  return client.List(&Client::Stub::ListEvaluations, request, [&](const auto& page) {
    for (const v1::Evaluation& each : page.evaluations()) {
      if (arguments.json) {
        Print(ToJson(each));
        continue;
      }
      Print("Step ", each.step(),
            !each.has_loss() ? ""
                             : absl::StrFormat(": validation loss %.4f, token accuracy %.1f%%",
                                               each.loss(), 100 * each.token_accuracy()));
      PrintDetails(each);
    }
    return true;
  });
}

absl::Status PrintRows(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Job job, client.GetJob(arguments.id));
  v1::ListRowsRequest request;
  request.set_job_id(job.id());
  request.set_step(arguments.step.value_or(job.step()));
  request.set_page_size(100);
  return client.List(&Client::Stub::ListRows, request, [&](const auto& page) {
    for (const v1::Row& row : page.rows()) {
      if (arguments.json) {
        Print(ToJson(row));
        continue;
      }
      Print(row.file().empty() ? absl::StrCat("Row ", row.index())
                               : absl::StrCat(row.file(), ":", row.line()),
            row.source().empty() ? "" : " (" + row.source() + ")");
      Print("  ", Hanging(Marked(row.pieces()), "  "), row.truncated() ? "…\n" : "\n");
    }
    return true;
  });
}

}  // namespace ballast
