// The commands for sweeps.
#include <set>

#include "absl/time/clock.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/page_link.h"
#include "client/cli/upload.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/job/environment.h"
#include "common/job/records.h"
#include "common/job/results.h"
#include "common/job_file/job_file.h"
#include "common/storage/checksum.h"

namespace ballast {

namespace {

using Trial = v1::Sweep::Trial;

std::string StateOf(const Trial& trial) {
  if (trial.state() == v1::Job::STATE_UNSPECIFIED) return "DELETED";
  const bool lost = trial.state() == v1::Job::PAUSED && trial.lost_round() > 0;
  return absl::StrCat(v1::Job::State_Name(trial.state()),
                      lost ? absl::StrCat(" after round ", trial.lost_round()) : "");
}

void PrintTable(const v1::Sweep& sweep) {
  const auto in_order = [](const Trial& trial) {
    return std::map(trial.settings().begin(), trial.settings().end());
  };
  std::vector<std::string> heading = {"ID", absl::AsciiStrToUpper(sweep.metric()), "STATE", "STEP"};
  std::ranges::copy(in_order(sweep.trials(0)) | std::views::keys, std::back_inserter(heading));
  Table table(heading);
  int64_t steps = 0;
  int64_t shared = 0;
  for (const Trial& trial : sweep.trials()) {
    std::vector<std::string> cells = {trial.job_id(), FormatLoss(trial.has_value(), trial.value()),
                                      StateOf(trial), absl::StrCat(trial.step())};
    std::ranges::copy(in_order(trial) | std::views::values, std::back_inserter(cells));
    cells.resize(heading.size());
    table.Add(cells);
    steps += trial.step();
    shared += std::min(trial.step(), trial.shared_steps());
  }
  table.Flush();
  Print("\n", Count(steps - shared, "step"), " in all",
        shared > 0 ? absl::StrCat(", and ", shared, " more that were shared.") : ".");
  if (sweep.has_end_time()) Print(DescribeOutcome(sweep));
}

absl::StatusOr<v1::Sweep> AwaitSweep(Client& client, const std::string& id,
                                     const std::function<void(const v1::Sweep&)>& take) {
  while (true) {
    ASSIGN_OR_RETURN(v1::Sweep sweep, client.GetSweep(id));
    take(sweep);
    if (sweep.has_end_time()) return sweep;
    absl::SleepFor(absl::Milliseconds(250));
  }
}

absl::Status OutcomeOf(const v1::Sweep& sweep) {
  if (!sweep.best_job_id().empty()) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(sweep.id(), " has no best job. `ballast show ",
                                         sweep.trials(0).job_id(),
                                         "` tells what became of one trial."));
}

}  // namespace

absl::Status RunSweep(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(v1::CreateSweepRequest request,
                   LoadSweepFile(arguments.file, arguments.overrides));
  request.set_request_id(RandomHex(16));
  if (client.is_local()) *request.mutable_environment() = ToProto(OwnEnvironment());
  for (const auto& trial : request.trials()) {
    v1::ListInputsRequest inputs;
    *inputs.mutable_spec() = trial.spec();
    RETURN_IF_ERROR(ProvideInputs(client, inputs, *request.mutable_uploads()));
  }
  ASSIGN_OR_RETURN(const v1::Sweep sweep, client.Call(&Client::Stub::CreateSweep, request));
  if (arguments.detach) {
    Print(arguments.json ? ToJson(sweep) : sweep.id());
    return absl::OkStatus();
  }
  Arguments following = arguments;
  following.id = sweep.id();
  if (arguments.json) return WaitForSweep(client, following);
  ASSIGN_OR_RETURN(const std::string link, LinkTo(client, "sweeps/" + sweep.id()));
  Print("Submitted ", sweep.name(), " as ", sweep.id(), ", with ",
        Count(sweep.trials_size(), "trial"), ". It goes on after Ctrl-C; `ballast cancel ",
        sweep.id(), "` ends it.");
  Print("Page: ", link);
  return WatchSweep(client, following);
}

absl::Status WaitForSweep(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Sweep sweep,
                   AwaitSweep(client, arguments.id, [](const v1::Sweep&) {}));
  if (arguments.json) Print(ToJson(sweep));
  return OutcomeOf(sweep);
}

absl::Status WatchSweep(Client& client, const Arguments& arguments) {
  std::set<std::string> told;
  const auto tell = [&](const v1::Sweep& sweep) {
    for (const Trial& trial : sweep.trials()) {
      if (!IsStopped(trial.state())) continue;
      const std::string line =
          arguments.json
              ? ToJson(trial)
              : absl::StrCat(trial.job_id(), " ", StateOf(trial), " at step ", trial.step(),
                             trial.has_value() ? ", " + sweep.metric() + " " : "",
                             FormatLoss(trial.has_value(), trial.value()), "  ",
                             Pairs(trial.settings()));
      if (told.insert(absl::StrCat(trial.job_id(), " ", trial.state(), " ", trial.step())).second)
        Print(line);
    }
  };
  ASSIGN_OR_RETURN(const v1::Sweep sweep, AwaitSweep(client, arguments.id, tell));
  if (!arguments.json) {
    Print("");
    PrintTable(sweep);
  }
  return OutcomeOf(sweep);
}

absl::Status ShowSweep(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Sweep sweep, client.GetSweep(arguments.id));
  if (arguments.json) {
    Print(ToJson(sweep));
    return absl::OkStatus();
  }
  const std::string stage =
      sweep.round() <= sweep.rounds()
          ? absl::StrCat("in round ", sweep.round(), " of ", sweep.rounds(), " of halving")
          : "running";
  Print(sweep.id(), " (", sweep.name(), "): ", sweep.has_end_time() ? "ended" : stage, "\n");
  PrintTable(sweep);
  return absl::OkStatus();
}

absl::Status CancelSweep(Client& client, const Arguments& arguments) {
  v1::CancelSweepRequest request;
  request.set_id(arguments.id);
  ASSIGN_OR_RETURN(const v1::Sweep sweep, client.Call(&Client::Stub::CancelSweep, request));
  for (const Trial& trial : sweep.trials()) {
    if (trial.state() == v1::Job::STATE_UNSPECIFIED || IsStopped(trial.state()) ||
        trial.lost_round() > 0)
      continue;
    RETURN_IF_ERROR(client.Watch(trial.job_id(), [](const auto&) {}).status());
  }
  return ShowSweep(client, arguments);
}

absl::Status DeleteSweep(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::Sweep sweep, client.GetSweep(arguments.id));
  if (!sweep.has_end_time())
    return absl::FailedPreconditionError(
        sweep.id() + " has not ended, so it must be cancelled before it is deleted.");
  for (const Trial& trial : sweep.trials()) {
    Arguments each = arguments;
    each.id = trial.job_id();
    if (trial.state() != v1::Job::STATE_UNSPECIFIED) RETURN_IF_ERROR(DeleteJob(client, each));
  }
  return absl::OkStatus();
}

absl::Status ListSweeps(Client& client, const Arguments& arguments) {
  Table table({"ID", "NAME", "USER", "STATE", "TRIALS", "BEST", "VALUE", "CREATED"});
  return client.List(&Client::Stub::ListSweeps, v1::ListSweepsRequest(), [&](const auto& page) {
    for (const v1::Sweep& sweep : page.sweeps()) {
      if (arguments.json) Print(ToJson(sweep));
      table.Add({sweep.id(), sweep.name(), sweep.user(), sweep.has_end_time() ? "ENDED" : "RUNNING",
                 absl::StrCat(sweep.trials_size()), sweep.best_job_id(),
                 FormatLoss(!sweep.best_job_id().empty(), sweep.trials(0).value()),
                 FormatTime(sweep.create_time())});
    }
    if (!arguments.json) table.Flush();
    return true;
  });
}

}  // namespace ballast
