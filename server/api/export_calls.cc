// CoordinatorService: the calls for exports.
#include <ranges>

#include "common/storage/job_folder.h"
#include "server/api/coordinator_service.h"
#include "server/api/pages.h"

namespace ballast {
namespace {

v1::Export Located(v1::Export summary, const v1::Job& job) {
  summary.set_folder(ExportFolder(job.folder(), summary.id()));
  return summary;
}

}  // namespace

absl::Status ReadExports(Core& core, const v1::ListExportsRequest& request,
                         v1::ListExportsResponse& response) {
  return ReadJob(core, request.job_id(), [&](Store& store, const v1::JobRecord& record) {
    const std::vector<v1::ExportRecord> all = store.ExportsOf(record.job().id());
    for (const v1::ExportRecord& each : std::views::reverse(all)) {
      if (!each.deleted()) *response.add_exports() = Located(each.summary(), record.job());
    }
    return absl::OkStatus();
  });
}

absl::StatusOr<v1::Export> ReadExport(Core& core, const v1::Token& caller, const std::string& id) {
  std::optional<v1::ExportRecord> found;
  RETURN_IF_ERROR(core.Read([&](Store& store) {
    found = store.FindExport(id);
    return absl::OkStatus();
  }));
  if (!found || found->deleted())
    return absl::NotFoundError(
        absl::StrCat("There is no export \"", id, "\". It may have expired."));
  ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core, found->summary().job_id()));
  RETURN_IF_ERROR(CheckOwner(caller, record.job()));
  return Located(found->summary(), record.job());
}

absl::Status CoordinatorService::CreateExport(const v1::Token& caller,
                                              const v1::CreateExportRequest& request,
                                              v1::Export& response) {
  core_.NoteClientCall();
  ASSIGN_OR_RETURN(const v1::JobRecord record, ReadRecord(core_, request.job_id()));
  RETURN_IF_ERROR(CheckOwner(caller, record.job()));
  return core_.Write([&](Cluster& cluster, absl::Time now) -> absl::Status {
    ASSIGN_OR_RETURN(const v1::Export made,
                     cluster.CreateExport(record.job().id(), request.options(),
                                          std::bind_front(NewId, "export"), now));
    response = Located(made, record.job());
    return absl::OkStatus();
  });
}

absl::Status CoordinatorService::DeleteExport(const v1::Token& caller,
                                              const v1::DeleteExportRequest& request,
                                              Empty& /*response*/) {
  RETURN_IF_ERROR(ReadExport(core_, caller, request.id()).status());
  return core_.Write([&](Cluster& cluster, absl::Time /*now*/) {
    cluster.DeleteExport(request.id());
    return absl::OkStatus();
  });
}

grpc::Status CoordinatorService::ListExports(Context* context,
                                             const v1::ListExportsRequest* request,
                                             v1::ListExportsResponse* response) {
  return Serve(*context, Right::kRead,
               [&](const v1::Token&) { return ReadExports(core_, *request, *response); });
}

}  // namespace ballast
