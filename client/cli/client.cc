#include "client/cli/client.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "absl/cleanup/cleanup.h"
#include "absl/time/clock.h"
#include "common/base/units.h"
#include "common/ipc/process.h"

namespace ballast {
namespace {

constexpr absl::Duration kPollInterval = absl::Milliseconds(20);
// For a server that has never answered, and for one that has and may be restarting.
constexpr absl::Duration kFirstPatience = absl::Seconds(3);
constexpr absl::Duration kPatience = absl::Seconds(30);
constexpr absl::Duration kStartPatience = absl::Minutes(2);

absl::StatusOr<pid_t> StartDetached(const Home& home) {
  RETURN_IF_ERROR(home.Make());
  ASSIGN_OR_RETURN(const File log, File::Open(home.log(), O_WRONLY | O_CREAT | O_APPEND));
  ASSIGN_OR_RETURN(const File nothing, File::Open("/dev/null", O_RDONLY));
  return Spawn({.arguments = {SiblingProgram("ballast"), "up", "--idle-timeout", "10m"},
                .descriptors = {{STDIN_FILENO, nothing.fd()},
                                {STDOUT_FILENO, log.fd()},
                                {STDERR_FILENO, log.fd()}},
                .own_session = true,
                .parent_death_signal = 0});
}

// Waits until Ballast is up in `home`, and returns its gRPC address.
absl::StatusOr<std::string> AwaitEndpoint(const Home& home, bool may_start) {
  pid_t started = 0;
  for (const absl::Time limit = SteadyNow() + kStartPatience; SteadyNow() < limit;) {
    const bool ours_ended = started != 0 && waitpid(started, nullptr, WNOHANG) != 0;
    if (IsLocked(home.lock())) {
      const auto endpoint =
          nlohmann::json::parse(ReadFile(home.endpoint(), 4096).value_or(""), nullptr, false);
      if (endpoint.contains("grpc")) return endpoint["grpc"].get<std::string>();
    } else if (!may_start) {
      return absl::UnavailableError(
          "Ballast was stopped. Unfinished jobs go on when it next starts.");
    } else if (ours_ended) {
      break;
    } else if (started == 0) {
      ASSIGN_OR_RETURN(started, StartDetached(home));
    }
    absl::SleepFor(kPollInterval);
  }
  return absl::UnavailableError(absl::StrCat("Ballast did not start. ", home.log().native(),
                                             " ends:\n", LastLines(home.log())));
}

}  // namespace

absl::Status Client::Connect() {
  if (home_) {
    // A watcher that started it again would undo `ballast down`.
    absl::StatusOr<std::string> address = AwaitEndpoint(*home_, heard_ == absl::InfinitePast());
    if (!address.ok()) return absl::UnavailableError(address.status().message());
    address_ = *std::move(address);
    ASSIGN_OR_RETURN(token_, ReadTokenFile(home_->token()));
  } else if (stub_ != nullptr) {
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(channel_, OpenChannel(address_, trust_));
  stub_ = v1::Coordinator::NewStub(channel_);
  return absl::OkStatus();
}

absl::Status Client::Retry(const std::function<grpc::Status(grpc::ClientContext&)>& call) {
  if (stub_ == nullptr) RETURN_IF_ERROR(Connect());
  absl::Time failing_since = absl::InfinitePast();
  while (true) {
    grpc::ClientContext context;
    AddToken(context, token_);
    absl::Status status = FromGrpc(call(context));
    // A server that shuts down cancels its streams.
    if (!absl::IsUnavailable(status) && !absl::IsCancelled(status) &&
        !absl::IsDeadlineExceeded(status)) {
      heard_ = SteadyNow();
      return status;
    }
    if (heard_ >= failing_since) failing_since = SteadyNow();
    const bool expected = home_ || heard_ != absl::InfinitePast();
    if (!waits_without_limit_ &&
        SteadyNow() - failing_since > (expected ? kPatience : kFirstPatience)) {
      return absl::UnavailableError(
          absl::StrCat("No answer from the server at ", address_, ": ", status.message(),
                       home_ ? ""
                             : "\nIf it is up, check that it and BALLAST_CA_FILE or "
                               "BALLAST_INSECURE agree about TLS."));
    }
    absl::SleepFor(5 * kPollInterval);
    RETURN_IF_ERROR(Connect());
  }
}

absl::StatusOr<v1::Job> Client::GetJob(const std::string& id) {
  v1::GetJobRequest request;
  request.set_id(id);
  return Call(&Stub::GetJob, request);
}

absl::StatusOr<v1::Sweep> Client::GetSweep(const std::string& id) {
  v1::GetSweepRequest request;
  request.set_id(id);
  return Call(&Stub::GetSweep, request);
}

absl::StatusOr<v1::Job> Client::Watch(
    const std::string& id, const std::function<void(const v1::WatchJobResponse&)>& take) {
  v1::WatchJobRequest request;
  request.set_id(id);
  v1::Job job;
  RETURN_IF_ERROR(Retry([&](grpc::ClientContext& context) {
    const auto stream = stub_->WatchJob(&context, request);
    for (v1::WatchJobResponse update; stream->Read(&update);) {
      heard_ = SteadyNow();
      if (!update.events().empty()) request.set_after_event(update.events().rbegin()->number());
      job = update.job();
      take(update);
    }
    return stream->Finish();
  }));
  return job;
}

absl::Status Client::Backup(const Path& file) {
  if (Exists(file)) return Invalid(file.native(), " exists already. Name a new file.");
  const Path draft = file.native() + ".draft";
  const absl::Cleanup remove = [&] { unlink(draft.c_str()); };
  absl::Status written;
  RETURN_IF_ERROR(Retry([&](grpc::ClientContext& context) {
    // It holds every job's spec and the tokens' hashes.
    unlink(draft.c_str());
    absl::StatusOr<File> copy = File::Open(draft, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (written = copy.status(); !written.ok()) return grpc::Status::OK;
    const auto stream = stub_->Backup(&context, {});
    for (v1::BackupResponse piece; stream->Read(&piece);) written.Update(copy->Write(piece.data()));
    written.Update(copy->Sync());
    return stream->Finish();
  }));
  RETURN_IF_ERROR(written);
  if (rename(draft.c_str(), file.c_str()) != 0) return Errno(file.native());
  return SyncFolder(file.parent_path());
}

absl::Status Client::Transfer(const std::function<absl::Status(ServerStore&, const Meter&)>& work) {
  return Retry([&](grpc::ClientContext& /*context*/) {
    ServerStore store(channel_, token_);
    std::atomic<int64_t> moved = 0;
    const absl::Status status = work(store, [&](int64_t bytes) {
      moved += bytes;
      return absl::OkStatus();
    });
    // More than the buffers of a connection to a server that stores nothing can take.
    if (moved > 128 << 20) heard_ = SteadyNow();
    return ToGrpc(status);
  });
}

absl::StatusOr<v1::Server> Client::Probe() {
  RETURN_IF_ERROR(Connect());
  grpc::ClientContext context;
  AddToken(context, token_);
  context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(1));
  v1::Server server;
  RETURN_IF_ERROR(FromGrpc(stub_->GetServer(&context, {}, &server)));
  return server;
}

}  // namespace ballast
