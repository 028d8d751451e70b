// The commands that start, follow and stop jobs.
#include <unistd.h>

#include <atomic>
#include <future>
#include <thread>

#include "absl/strings/ascii.h"
#include "client/cli/commands.h"
#include "client/cli/output.h"
#include "client/cli/progress.h"
#include "client/cli/upload.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/ipc/process.h"
#include "common/job/abilities.h"
#include "common/job/command_job.h"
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
  ASSIGN_OR_RETURN(*request.mutable_uploads(), UploadInputs(client, inputs));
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

absl::Status Follow(Client& client, const std::string& id) {
  Job job;
  {
    Progress progress;
    ASSIGN_OR_RETURN(job, client.Watch(id, [&](const auto& update) { progress.Show(update); }));
  }
  RETURN_IF_ERROR(Outcome(job));
  ASSIGN_OR_RETURN(const std::vector<v1::Checkpoint> checkpoints, FetchCheckpoints(client, id));
  ASSIGN_OR_RETURN(const v1::Server server, client.Call(&Stub::GetServer, {}));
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
  // The server may listen on 0.0.0.0, so its host is the one that we reached it by.
  const std::string& http = server.http_address();
  const std::string site = absl::StrCat(server.tls() ? "https://" : "http://",
                                        client.address().substr(0, client.address().rfind(':')),
                                        http.substr(http.rfind(':')));
  Print("Metrics:  ", site, "/metrics");
  Print("Plots:    ", site, "/ (it asks for your token)");
  Print("History:  `ballast show ", id, "`, and `steps`, `events` or `logs` likewise.");
  return absl::OkStatus();
}

}  // namespace

absl::Status RunJob(Client& client, const Arguments& arguments) {
  // On a thread that has the signal blocked, as gRPC's own then do, while this one can still be
  // interrupted in a long upload.
  const auto describe = [&] {
    const Signals blocked({SIGINT});
    return Describe(client, arguments);
  };
  ASSIGN_OR_RETURN(const v1::CreateJobRequest request,
                   std::async(std::launch::async, describe).get());
  const Signals interrupts({SIGINT});
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::CreateJob, request));
  Print("Submitted ", job.name(), " as ", job.id(), ". Ctrl-C pauses it.");
  if (AbilitiesOf(job.spec()).runs_user_code)
    Print("Its output: ballast logs ", job.id(), " --follow");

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
  const absl::Status status = Follow(client, job.id());
  done = true;
  listener.join();
  return status;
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
  if (!arguments.json) return Follow(client, arguments.id);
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
  request.set_id(arguments.id);
  if (client.is_local()) *request.mutable_environment() = ToProto(OwnEnvironment());
  if (!arguments.overrides.empty()) {
    ASSIGN_OR_RETURN(const Job before, client.GetJob(arguments.id));
    ASSIGN_OR_RETURN(*request.mutable_spec(), ChangeSpec(before.spec(), arguments.overrides));
  }
  for (const std::string& assignment : arguments.overrides) {
    request.add_set_fields(absl::StripAsciiWhitespace(assignment.substr(0, assignment.find('='))));
  }
  v1::ListInputsRequest inputs;
  inputs.set_job_id(arguments.id);
  if (request.has_spec()) *inputs.mutable_spec() = request.spec();
  ASSIGN_OR_RETURN(*request.mutable_uploads(), UploadInputs(client, inputs));
  ASSIGN_OR_RETURN(const Job job, client.Call(&Stub::ResumeJob, request));
  Print(job.id(), " goes on", WithStep(" from step ", job), ". Follow it with: ballast watch ",
        job.id());
  return absl::OkStatus();
}

absl::Status CancelJob(Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(Ask(client, &Stub::CancelJob, arguments.id).status());
  ASSIGN_OR_RETURN(const Job job, Await(client, arguments.id));
  Print(job.id(), " ", Job::State_Name(job.state()), ". ", job.state_reason());
  return absl::OkStatus();
}

}  // namespace ballast
