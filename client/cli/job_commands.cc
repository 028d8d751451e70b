// The commands that start, follow and stop jobs.
#include <unistd.h>

#include <atomic>
#include <future>
#include <mutex>
#include <thread>

#include "absl/strings/str_split.h"
#include "client/cli/commands.h"
#include "client/cli/logs.h"
#include "client/cli/output.h"
#include "client/cli/page_link.h"
#include "client/cli/progress.h"
#include "client/cli/upload.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"
#include "common/job/command_job.h"
#include "common/job/records.h"
#include "common/job_file/job_file.h"

namespace ballast {
namespace {

using Stub = Client::Stub;
using v1::Job;

// Uploads what the job needs.
absl::StatusOr<v1::CreateJobRequest> Describe(Client& client, const Arguments& arguments) {
  v1::CreateJobRequest request;
  ASSIGN_OR_RETURN(*request.mutable_spec(), LoadJobFile(arguments.file, arguments.overrides));
  request.set_request_id(RandomHex(16));  // A retry cannot make a second job.
  if (client.is_local()) *request.mutable_environment() = ToProto(OwnEnvironment());
  v1::ListInputsRequest inputs;
  *inputs.mutable_spec() = request.spec();
  RETURN_IF_ERROR(ProvideInputs(client, inputs, *request.mutable_uploads()));
  return request;
}

template <typename Request>
absl::StatusOr<Job> Ask(Client& client, Client::Method<Request, Job> method,
                        const std::string& id) {
  Request request;
  request.set_id(id);
  return client.Call(method, request);
}

absl::StatusOr<Job> Await(Client& client, const std::string& id) {
  return client.Watch(id, [](const v1::WatchJobResponse&) {});
}

std::string HowToContinue(const Job& job) {
  return absl::StrCat("Continue with: ballast resume ", job.id());
}

// A command that reports nothing has no step to name.
std::string WithStep(std::string_view words, const Job& job) {
  return HasSteps(job) ? absl::StrCat(words, job.step()) : "";
}

absl::Status Outcome(const Job& job) {
  if (job.state() == Job::SUCCEEDED) return absl::OkStatus();
  const std::string advice = job.state() == Job::FAILED
                                 ? absl::StrCat("The whole story: ballast show ", job.id())
                                 : HowToContinue(job);
  return absl::AbortedError(absl::StrCat(job.id(), " ", Job::State_Name(job.state()), ". ",
                                         job.state_reason(), "\n", advice));
}

// With rank 0's output, for a command. What happened before `since` is left out.
absl::StatusOr<Job> ShowProgress(Client& client, const Job& start, absl::Time since) {
  Progress progress(since);
  std::mutex mutex;
  Job latest = start;
  const auto show = [&](const v1::WatchJobResponse& update) {
    const std::scoped_lock lock(mutex);
    latest = update.job();
    progress.Show(update);
  };
  if (!AbilitiesOf(start.spec()).runs_user_code) return client.Watch(start.id(), show);

  Arguments which;
  which.id = start.id();
  which.rank = 0;
  which.bare_lines = true;
  which.first_attempt =
      start.attempts_size() +
      (start.attempts().empty() || start.attempts().rbegin()->has_end_time() ? 1 : 0);
  LogReader output(which, [&](const std::string& line) { progress.ShowOutput(line); });
  Client second = client;
  std::atomic<bool> done = false;
  std::thread reader([&] {
    for (; !done; absl::SleepFor(absl::Milliseconds(250))) {
      const std::scoped_lock lock(mutex);
      output.CatchUp(second, latest, /*last=*/false).IgnoreError();
    }
  });
  absl::StatusOr<Job> job = client.Watch(start.id(), [&](const v1::WatchJobResponse& update) {
    // An attempt's output comes before the news of its end.
    if (!update.events().empty()) {
      const std::scoped_lock lock(mutex);
      output.CatchUp(second, update.job(), IsStopped(update.job().state())).IgnoreError();
    }
    show(update);
  });
  done = true;
  reader.join();
  return job;
}

absl::Status Follow(Client& client, const Job& start, absl::Time since = absl::InfinitePast()) {
  const std::string& id = start.id();
  ASSIGN_OR_RETURN(const Job job, ShowProgress(client, start, since));
  RETURN_IF_ERROR(Outcome(job));
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> checkpoints, FetchCheckpoints(client, id));
  ASSIGN_OR_RETURN(const std::string site, SiteOf(client));
  ASSIGN_OR_RETURN(const std::string link, LinkTo(client, "jobs/" + id));
  Print(id, " SUCCEEDED. ", job.state_reason(), " ",
        !HasSteps(job) ? "" : Count(job.overflows(), "overflow") + ", ",
        Count(job.restarts(), "restart"), ".");
  if (AbilitiesOf(job.spec()).runs_user_code) {
    if (!checkpoints.empty()) Print("Saved:    ", checkpoints.back().path());
    Print("Folder:   ", LastingFolder(job.folder()).native());
    if (!Exists(job.folder()))
      Print("          `ballast export ", id, " FOLDER` fetches its files.");
  } else if (!checkpoints.empty()) {
    Print("Model:    ", checkpoints.back().path());
    Print("          `ballast export ", id, " FOLDER` writes it in Hugging Face's format.");
  }
  Print("Metrics:  ", site, "/metrics");
  Print("Plots:    ", link);
  Print("History:  `ballast show ", id, "`, and `steps`, `events` or `logs` likewise.");
  return absl::OkStatus();
}

// On a thread that has the signal blocked, as gRPC's own then do, while this one can still be
// interrupted in a long upload.
template <typename Work>
auto WithoutInterrupts(const Work& work) {
  const auto blocking = [&] {
    const Signals blocked({SIGINT});
    return work();
  };
  return std::async(std::launch::async, blocking).get();
}

absl::Status FollowUntilInterrupted(Client& client, const Job& job, const Signals& interrupts) {
  std::atomic<bool> done = false;
  std::thread listener([&, own = client]() mutable {
    for (bool asked = false; !done;) {
      if (interrupts.Wait(absl::Milliseconds(50)) == 0) continue;
      if (std::exchange(asked, true)) {
        WriteLine(stderr, absl::StrCat("\nIt pauses in the background. ", HowToContinue(job)));
        _exit(1);
      }
      WriteLine(stderr,
                absl::StrCat("\nPausing", AbilitiesOf(job.spec()).resumes ? " after this step" : "",
                             ". Ctrl-C again stops waiting for that."));
      const absl::Status status = Ask(own, &Stub::PauseJob, job.id()).status();
      if (!status.ok()) WriteLine(stderr, status.message());
    }
  });
  const absl::Status status = Follow(client, job);
  done = true;
  listener.join();
  return status;
}

// The spec of an existing job with the overrides, and the files that are new in it.
template <typename Request>
absl::Status DescribeChanges(Client& client, const Arguments& arguments, Request& request) {
  request.set_id(arguments.id);
  if (client.is_local()) *request.mutable_environment() = ToProto(OwnEnvironment());
  v1::ListInputsRequest inputs;
  inputs.set_job_id(arguments.id);
  if (!arguments.overrides.empty()) {
    ASSIGN_OR_RETURN(const Job before, client.GetJob(arguments.id));
    ASSIGN_OR_RETURN(*request.mutable_spec(), ChangeSpec(before.spec(), arguments.overrides));
    *inputs.mutable_spec() = request.spec();
  } else if (std::is_same_v<Request, v1::ForkJobRequest>) {
    return absl::OkStatus();
  }
  return ProvideInputs(client, inputs, *request.mutable_uploads());
}

}  // namespace

absl::Status RunJob(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::CreateJobRequest request,
                   WithoutInterrupts([&] { return Describe(client, arguments); }));
  const Signals interrupts({SIGINT});
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::CreateJob, request));
  Print("Submitted ", job.name(), " as ", job.id(), ". Ctrl-C pauses it.");
  ASSIGN_OR_RETURN(const std::string link, LinkTo(client, "jobs/" + job.id()));
  Print("Page: ", link);
  return FollowUntilInterrupted(client, job, interrupts);
}

absl::Status SubmitJob(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const v1::CreateJobRequest request, Describe(client, arguments));
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::CreateJob, request));
  Print(job.id());
  return absl::OkStatus();
}

absl::Status WaitForJob(Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const Job job, Await(client, arguments.id));
  if (arguments.json) Print(ToJson(job));
  return Outcome(job);
}

absl::Status WatchJob(Client& client, const Arguments& arguments) {
  if (!arguments.json) {
    ASSIGN_OR_RETURN(const Job job, client.GetJob(arguments.id));
    return Follow(client, job);
  }
  ASSIGN_OR_RETURN(const Job job, client.Watch(arguments.id, [](const auto& update) {
    Print(ToJson(update.job()));
  }));
  return Outcome(job);
}

absl::Status PauseJob(Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(Ask(client, &Stub::PauseJob, arguments.id).status());
  ASSIGN_OR_RETURN(const Job job, Await(client, arguments.id));
  if (job.state() == Job::PAUSED) {
    Print(job.id(), " is paused", WithStep(" at step ", job), ". ", HowToContinue(job));
    return absl::OkStatus();
  }
  if (job.state() == Job::SUCCEEDED) Print(job.id(), " reached its end before it could pause.");
  return Outcome(job);
}

absl::Status ResumeJob(Client& client, const Arguments& arguments) {
  v1::ResumeJobRequest request;
  RETURN_IF_ERROR(DescribeChanges(client, arguments, request));
  for (const std::string& assignment : arguments.overrides) {
    request.add_set_fields(FieldOf(assignment));
  }
  const absl::Time asked = absl::Now();
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::ResumeJob, request));
  Print(job.id(), " goes on", WithStep(" from step ", job),
        arguments.follow ? "." : ". Follow it with: ballast watch " + job.id());
  return arguments.follow ? Follow(client, job, asked) : absl::OkStatus();
}

absl::Status ForkJob(Client& client, const Arguments& arguments) {
  v1::ForkJobRequest request;
  RETURN_IF_ERROR(DescribeChanges(client, arguments, request));
  if (arguments.step) request.set_step(*arguments.step);
  request.set_request_id(RandomHex(16));
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::ForkJob, request));
  Print(job.id());
  return arguments.follow ? Follow(client, job, FromProto(job.create_time())) : absl::OkStatus();
}

absl::Status LabelJob(Client& client, const Arguments& arguments) {
  v1::LabelJobRequest request;
  request.set_id(arguments.id);
  for (const std::string& label : arguments.labels) {
    if (!absl::StrContains(label, '=')) return Invalid(label, ": write it as NAME=VALUE.");
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(AsUtf8(label), absl::MaxSplits('=', 1));
    (*request.mutable_set())[parts.first] = parts.second;
  }
  for (const std::string& name : arguments.remove) request.add_remove(AsUtf8(name));
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::LabelJob, request));
  Print(job.id(), job.spec().labels().empty() ? " has no labels." : ": ",
        Pairs(job.spec().labels()));
  return absl::OkStatus();
}

absl::Status CancelJob(Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(Ask(client, &Stub::CancelJob, arguments.id).status());
  ASSIGN_OR_RETURN(const Job job, Await(client, arguments.id));
  Print(job.id(), " ", Job::State_Name(job.state()), ". ", job.state_reason());
  return absl::OkStatus();
}

}  // namespace ballast
