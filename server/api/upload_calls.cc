// StorageService: the calls by which a submitter finds out what to upload.
#include "common/job/spec.h"
#include "server/api/pages.h"
#include "server/api/storage_service.h"

namespace ballast {
namespace {

constexpr absl::Duration kProbePatience = absl::Seconds(5);
constexpr size_t kMaxProbeBytes = 1 << 20;

// A job's inputs are fixed, except that a failed one gets its code anew, as it does its
// environment.
bool IsTakenAnew(const v1::JobRecord& record, const InputField& field) {
  if (field.kind == v1::Input::CODE && record.job().state() == v1::Job::FAILED &&
      UploadOf(record.uploads(), *field.path) != nullptr) {
    return true;
  }
  v1::JobSpec before = record.job().spec();
  return std::ranges::none_of(InputFieldsOf(before),
                              [&](const InputField& old) { return *old.path == *field.path; });
}

}  // namespace

grpc::Status StorageService::ListInputs(Context* context, const v1::ListInputsRequest* request,
                                        v1::Inputs* response) {
  return Serve(*context, [&](const v1::Token& caller) -> absl::Status {
    std::optional<v1::JobRecord> record;
    if (!request->job_id().empty()) {
      ASSIGN_OR_RETURN(record, ReadRecord(core_, request->job_id()));
      // With a spec, it may be for a fork.
      if (!request->has_spec()) RETURN_IF_ERROR(CheckOwner(caller, record->job()));
    }
    v1::JobSpec spec = record && !request->has_spec() ? record->job().spec() : request->spec();
    // Nothing is uploaded for a job that would be refused.
    RETURN_IF_ERROR(CheckLimits(caller, spec));
    RETURN_IF_ERROR(CompleteSpec(spec));
    std::set<std::string> listed;
    for (const InputField& field : InputFieldsOf(spec)) {
      const bool stored =
          field.kind == v1::Input::CHECKPOINT && IsWithin(*field.path, core_.storage().native());
      if (IsS3(*field.path) || stored || (record && !IsTakenAnew(*record, field))) continue;
      if (!listed.insert(*field.path).second) continue;
      v1::Input& input = *response->add_inputs();
      input.set_path(*field.path);
      input.set_kind(field.kind);
    }
    return absl::OkStatus();
  });
}

absl::Status StorageService::Probe(const v1::Inputs& request, v1::Inputs& response) {
  const auto too_many = [](const v1::Input& each) { return each.stamps_size() > kMostStamps; };
  if (request.ByteSizeLong() > kMaxProbeBytes || std::ranges::any_of(request.inputs(), too_many)) {
    return Invalid("A probe may have 1 MiB, and ", kMostStamps, " stamps for each input.");
  }
  v1::Probe probe;
  probe.set_id(RandomHex(8));
  *probe.mutable_inputs() = request.inputs();
  absl::Status status = core_.Write([&](Cluster& cluster, absl::Time /*now*/) {
    cluster.BeginProbe(probe);
    return absl::OkStatus();
  });
  const absl::Time deadline = SteadyNow() + kProbePatience;
  for (bool answered = !status.ok(); !answered && SteadyNow() < deadline;) {
    absl::SleepFor(absl::Milliseconds(2));
    core_.Inspect([&](const Cluster& cluster) { answered = cluster.IsAnswered(probe.id()); });
  }
  std::optional<std::set<std::string>> unseen;
  status.Update(core_.Write([&](Cluster& cluster, absl::Time /*now*/) {
    unseen = cluster.EndProbe(probe.id());
    return absl::OkStatus();
  }));
  for (const v1::Input& input : request.inputs()) {
    if (unseen ? unseen->contains(input.path()) : !Sees(input)) *response.add_inputs() = input;
  }
  return status;
}

grpc::Status StorageService::ProbeInputs(Context* context, const v1::Inputs* request,
                                         v1::Inputs* response) {
  return Serve(*context, [&](const v1::Token& /*caller*/) { return Probe(*request, *response); });
}

grpc::Status StorageService::OpenUpload(Context* context, const v1::OpenUploadRequest* request,
                                        v1::OpenUploadResponse* response) {
  return Serve(*context, [&](const v1::Token& caller) -> absl::Status {
    core_.NoteClientCall();
    if (!request->job_id().empty()) {
      if (!IsNode(caller)) return absl::PermissionDeniedError("Only an agent may give job_id.");
      RETURN_IF_ERROR(CheckIsOpen(request->job_id()));
    }
    ASSIGN_OR_RETURN(*response, core_.uploads().Open(request->tree()));
    if (request->job_id().empty()) return absl::OkStatus();
    return core_.uploads().Refer(request->job_id(), response->tree());
  });
}

}  // namespace ballast
