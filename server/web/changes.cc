#include "server/web/changes.h"

#include "common/base/proto_json.h"
#include "common/job/spec.h"
#include "server/api/pages.h"
#include "server/web/submission.h"

namespace ballast {
namespace {

// Answers the request in `body` with what `call` fills in, both as JSON.
template <typename Request, typename Response, typename Call>
absl::StatusOr<Answer> InJson(std::string_view body, const Call& call) {
  Request request;
  RETURN_IF_ERROR(FromJson(body, request));
  // A browser has no environment of its own to give.
  if constexpr (requires { request.clear_environment(); }) request.clear_environment();
  Response response;
  RETURN_IF_ERROR(call(request, response));
  if constexpr (std::is_same_v<Response, v1::Job>) HideSecrets(*response.mutable_spec());
  return Answer{.body = ToJson(response)};
}

template <typename Request, typename Response>
absl::StatusOr<Answer> Relay(const Services& services, const v1::Token& caller,
                             std::string_view body,
                             CoordinatorService::Shared<Request, Response> call) {
  return InJson<Request, Response>(body, std::bind_front(call, &services.coordinator, caller));
}

absl::Status OpenUpload(Core& core, const v1::OpenUploadRequest& request,
                        v1::OpenUploadResponse& response) {
  ASSIGN_OR_RETURN(response, core.uploads().Open(request.tree()));
  return absl::OkStatus();
}

absl::Status OfferDownload(const Services& services, const v1::Token& caller,
                           const v1::DownloadRequest& request, v1::DownloadResponse& response) {
  ASSIGN_OR_RETURN(const v1::Export made, ReadExport(services.core, caller, request.export_id()));
  if (std::ranges::count(made.files(), request.file(), &v1::FileRecord::path) == 0)
    return absl::NotFoundError(made.id() + " has no such file.");
  response.set_code(services.tokens.MakeDownloadCode(caller, Path(made.folder()) / request.file()));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Answer> AnswerChange(const Services& services, const v1::Token& caller,
                                    std::string_view path, std::string_view body) {
  using Service = CoordinatorService;
  services.core.NoteClientCall();
  if (path == "fork") return Relay(services, caller, body, &Service::ForkJob);
  if (path == "label") return Relay(services, caller, body, &Service::LabelJob);
  if (path == "pause") return Relay(services, caller, body, &Service::PauseJob);
  if (path == "resume") return Relay(services, caller, body, &Service::ResumeJob);
  if (path == "cancel") return Relay(services, caller, body, &Service::CancelJob);
  if (path == "cancel-sweep") return Relay(services, caller, body, &Service::CancelSweep);
  if (path == "export") return Relay(services, caller, body, &Service::CreateExport);
  if (path == "delete-export") return Relay(services, caller, body, &Service::DeleteExport);
  if (path == "download") {
    return InJson<v1::DownloadRequest, v1::DownloadResponse>(
        body, std::bind_front(OfferDownload, services, caller));
  }
  if (path == "submit") {
    return InJson<v1::SubmitRequest, v1::SubmitResponse>(body,
                                                         std::bind_front(Submit, services, caller));
  }
  if (path == "upload") {
    return InJson<v1::OpenUploadRequest, v1::OpenUploadResponse>(
        body, std::bind_front(OpenUpload, std::ref(services.core)));
  }
  if (path != "chunk") return absl::NotFoundError("There is no such page.");
  RETURN_IF_ERROR(services.core.uploads().PutChunk(body));
  return Answer{.body = "{}"};
}

}  // namespace ballast
