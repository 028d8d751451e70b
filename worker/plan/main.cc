// ballast-plan: reads a PlanRequest from the socket on descriptor 3, and answers
// with PlanReports. Agents run it to prepare a job, and so does `ballast check`.
#include <iostream>
#include <optional>

#include "common/base/proto_json.h"
#include "common/base/version.h"
#include "common/ipc/line_channel.h"
#include "worker/plan/check.h"
#include "worker/plan/origin.h"
#include "worker/plan/planner.h"
#include "worker/plan/resume_from.h"

namespace ballast {
namespace {

absl::Status Answer(LineChannel& channel) {
  v1::PlanRequest request;
  ASSIGN_OR_RETURN(const LineChannel::Got got, channel.Receive(request));
  if (got != LineChannel::Got::kMessage) {
    return absl::UnavailableError("ballast-plan is run by ballast-agent and `ballast check`.");
  }
  v1::PlanReport report;
  const auto progress = [&](const std::string& text) {
    v1::PlanReport update;
    update.set_progress(text);
    channel.Send(update).IgnoreError();
  };
  // A wrong folder is found before a download that may take an hour.
  std::optional<v1::Manifest> source;
  if (request.spec().checkpoint().has_resume_from() && !request.has_previous() &&
      !request.has_origin()) {
    ASSIGN_OR_RETURN(source, OpenResumeSource(request.spec()));
  }
  if (request.origin().is_model()) {
    progress(absl::StrCat("Taking the model of ", request.spec().model().job(), "."));
    ASSIGN_OR_RETURN(*request.mutable_spec()->mutable_model()->mutable_path(),
                     InheritModel(request));
    request.clear_origin();
  }
  ASSIGN_OR_RETURN(*report.mutable_plan(), MakePlan(request, source, progress));
  if (source) RETURN_IF_ERROR(CheckResumeSource(*source, request, report.plan()));
  if (source && !request.check_only()) {
    progress("Taking in checkpoint.resume_from.");
    ASSIGN_OR_RETURN(*report.mutable_imported(), ImportCheckpoint(*source, request, report.plan()));
  }
  if (!request.origin().checkpoint().empty()) {
    ASSIGN_OR_RETURN(*report.mutable_imported(), InheritCheckpoint(request, report.plan()));
  }
  if (request.check_only()) {
    const v1::Plan plan = report.plan();
    ASSIGN_OR_RETURN(*report.mutable_check(), CheckPlan(request, plan));
  }
  // It can be as long as a row, and only `ballast check` shows it.
  if (report.has_plan()) report.mutable_plan()->clear_sample();
  return channel.Send(report);
}

}  // namespace
}  // namespace ballast

int main(int argc, char** argv) {
  if (ballast::AnswerVersion(argc, argv)) return 0;
  ballast::LineChannel channel{ballast::Fd(ballast::kChannelFd)};
  const absl::Status status = ballast::Answer(channel);
  if (status.ok()) return 0;
  if (!absl::IsInvalidArgument(status)) {
    std::cerr << status.message() << '\n';
    return 1;
  }
  ballast::v1::PlanReport report;
  report.set_invalid(ballast::AsUtf8(status.message()));
  channel.Send(report).IgnoreError();
  return 2;
}
