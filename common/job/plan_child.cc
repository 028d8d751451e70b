#include "common/job/plan_child.h"

#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"

namespace ballast {

absl::Status AskChild(const std::vector<std::string>& arguments, const v1::PlanRequest& request,
                      const std::function<absl::StatusOr<bool>(v1::PlanReport&)>& take) {
  ASSIGN_OR_RETURN(auto ends, LineChannel::Pair());
  const int theirs = ends.second.get();
  ASSIGN_OR_RETURN(const pid_t pid,
                   Spawn({.arguments = arguments,
                          .descriptors = {{STDIN_FILENO, theirs}, {STDOUT_FILENO, theirs}}}));
  ends.second = Fd();
  absl::Cleanup end_it = [pid] {
    kill(pid, SIGKILL);
    WaitFor(pid);
  };
  // If it has died already, its exit status says more than a broken socket.
  ends.first.Send(request).IgnoreError();
  for (v1::PlanReport report;;) {
    ASSIGN_OR_RETURN(const LineChannel::Got got, ends.first.Receive(report));
    if (got == LineChannel::Got::kClosed) break;
    if (report.has_invalid()) return Invalid(report.invalid());
    ASSIGN_OR_RETURN(const bool done, take(report));
    if (done) return absl::OkStatus();
  }
  std::move(end_it).Cancel();
  return absl::UnavailableError(
      absl::StrCat(Path(arguments[0]).filename().native(), " ", DescribeExit(WaitFor(pid)), "."));
}

}  // namespace ballast
