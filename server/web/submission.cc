#include "server/web/submission.h"

#include <set>

#include "absl/strings/match.h"
#include "common/job_file/job_file.h"
#include "common/remote/inputs.h"

namespace ballast {
namespace {

using v1::Input;
using Missing = v1::SubmitResponse::Missing;

// Where the browser's files are, as a spec names them.
constexpr std::string_view kUploadFolder = "/uploaded";
constexpr int kMostFiles = 100'000;

// The files that were chosen in the browser, by their paths in kUploadFolder.
class ChosenFiles {
 public:
  explicit ChosenFiles(const v1::SubmitRequest& request) {
    for (const std::string& file : request.files()) paths_.insert(Path(kUploadFolder) / file);
  }

  bool HasFolder(const Path& folder) const {
    const auto first = paths_.lower_bound(folder / "");
    return first != paths_.end() && IsWithin(*first, folder.native());
  }

  // What the command line would upload for it. That may be no file at all.
  Missing Select(const InputField& field) const {
    const Path path = *field.path;
    Path folder = path;
    std::vector<std::string> entries;
    if (field.kind != Input::FILES) {
      entries = field.kind == Input::MODEL ? ModelFilesAmong(Below(path)) : Below(path);
    } else if (paths_.contains(path)) {
      folder = path.parent_path();
      entries = {path.filename()};
    } else {
      while (folder != kUploadFolder && (folder == path || !HasFolder(folder)))
        folder = folder.parent_path();
      entries = Below(folder);
      const Path pattern = path.lexically_relative(folder);
      std::erase_if(entries, [&](const std::string& each) { return !MatchesGlob(pattern, each); });
    }
    Missing missing;
    missing.set_path(path);
    missing.set_folder(folder);
    for (const std::string& entry : entries) {
      missing.add_entries(entry);
      missing.add_files((folder / entry).lexically_relative(kUploadFolder));
    }
    return missing;
  }

 private:
  std::vector<std::string> Below(const Path& folder) const {
    const std::string start = folder / "";
    std::vector<std::string> below;
    for (auto each = paths_.lower_bound(start); each != paths_.end() && each->starts_with(start);
         ++each)
      below.push_back(each->substr(start.size()));
    return below;
  }

  std::set<std::string> paths_;
};

absl::StatusOr<v1::ParseJobResponse> ParseIn(std::string_view folder,
                                             const v1::SubmitRequest& request) {
  v1::ParseJobRequest job;
  job.set_file(request.file());
  job.set_text(request.text());
  *job.mutable_overrides() = request.overrides();
  job.set_file_folder(folder);
  job.set_current_folder(folder);
  return ParseWithinLimit(job);
}

// Those that were written so.
absl::StatusOr<std::set<std::string>> AbsolutePathsIn(const v1::SubmitRequest& request) {
  ASSIGN_OR_RETURN(v1::ParseJobResponse parsed, ParseIn("", request));
  std::set<std::string> paths;
  const auto add = [&](v1::ParseJobResponse& job) {
    for (const InputField& field : InputFieldsOf(*job.mutable_spec())) paths.insert(*field.path);
  };
  add(parsed);
  std::ranges::for_each(*parsed.mutable_trials(), add);
  return paths;
}

absl::StatusOr<Missing> FindAmong(const ChosenFiles& chosen, const InputField& field) {
  constexpr std::string_view kOtherWay =
      "name the folder on the nodes in which relative paths start.";
  if (field.kind == Input::CODE) {
    return Invalid(
        "workdir: the page uploads no code, since it cannot leave out what .gitignore "
        "names. Use `ballast submit`, or ",
        kOtherWay);
  }
  if (!IsWithin(*field.path, kUploadFolder)) {
    return Invalid(field.name,
                   " leads out of the chosen folder. Write it from a folder above and "
                   "choose that, or ",
                   kOtherWay);
  }
  Missing missing = chosen.Select(field);
  if (!missing.entries().empty()) return missing;
  return Invalid(field.name, ": no chosen file matches ",
                 Path(*field.path).lexically_relative(kUploadFolder).native(),
                 ". Choose the folder that it starts in, or ", kOtherWay);
}

// Adds the uploads that the specs need and the request lacks.
absl::Status FindMissing(const v1::SubmitRequest& request, const ChosenFiles& chosen,
                         std::vector<v1::JobSpec> specs, v1::SubmitResponse& response) {
  ASSIGN_OR_RETURN(std::set<std::string> settled, AbsolutePathsIn(request));
  for (v1::JobSpec& spec : specs) {
    for (const InputField& field : InputFieldsOf(spec)) {
      if (!settled.insert(*field.path).second) continue;
      if (absl::StrContains(*field.path + "/", "/~/"))
        return Invalid(field.name, ": the server does not know your home folder. Write it out.");
      if (!request.folder().empty() || UploadOf(request.uploads(), *field.path) != nullptr)
        continue;
      ASSIGN_OR_RETURN(*response.add_missing(), FindAmong(chosen, field));
    }
  }
  return absl::OkStatus();
}

bool NodesHave(StorageService& storage, const Path& path) {
  v1::Inputs asked;
  asked.add_inputs()->set_path(path);
  v1::Inputs unseen;
  return storage.Probe(asked, unseen).ok() && unseen.inputs().empty();
}

absl::Status CheckSource(const v1::SubmitRequest& request) {
  if (request.file().empty()) return Invalid("The job file has no name.");
  if (request.files_size() > kMostFiles)
    return Invalid("More than the limit of ", kMostFiles, " files were chosen.");
  if (!std::ranges::all_of(request.files(), IsPlainPath))
    return Invalid("The chosen files' paths must be relative, with no \".\" or \"..\".");
  if (request.folder().empty()) return absl::OkStatus();
  if (!request.files().empty())
    return Invalid(
        "Relative paths start in the chosen files or in a folder on the nodes, not in both.");
  return request.folder().starts_with('/')
             ? absl::OkStatus()
             : Invalid("The folder on the nodes must be an absolute path.");
}

}  // namespace

absl::Status Submit(const Services& services, const v1::Token& caller,
                    const v1::SubmitRequest& request, v1::SubmitResponse& response) {
  RETURN_IF_ERROR(CheckSource(request));
  const ChosenFiles chosen(request);
  ASSIGN_OR_RETURN(const v1::ParseJobResponse parsed,
                   ParseIn(request.folder().empty() ? kUploadFolder : request.folder(), request));
  std::map<Path, bool> on_nodes;
  const PathTest exists = [&](const Path& path) {
    if (request.folder().empty()) return chosen.HasFolder(path);
    if (!on_nodes.contains(path)) on_nodes[path] = NodesHave(services.storage, path);
    return on_nodes.at(path);
  };
  v1::CreateJobRequest job;
  v1::CreateSweepRequest sweep;
  std::vector<v1::JobSpec> specs;
  if (parsed.spec().has_sweep()) {
    ASSIGN_OR_RETURN(sweep, CompleteTrials(parsed, request.file(), exists));
    for (const auto& trial : sweep.trials()) specs.push_back(trial.spec());
  } else {
    ASSIGN_OR_RETURN(*job.mutable_spec(), CompleteJob(parsed, request.file(), exists));
    specs.push_back(job.spec());
  }
  // Nothing is uploaded for a job that would be refused.
  for (const v1::JobSpec& spec : specs) RETURN_IF_ERROR(CheckLimits(caller, spec));
  RETURN_IF_ERROR(FindMissing(request, chosen, std::move(specs), response));
  if (!response.missing().empty()) return absl::OkStatus();

  const auto complete = [&](auto& creation) {
    creation.set_request_id(request.request_id());
    *creation.mutable_uploads() = request.uploads();
    return creation;
  };
  if (parsed.spec().has_sweep()) {
    v1::Sweep made;
    RETURN_IF_ERROR(services.coordinator.CreateSweep(caller, complete(sweep), made));
    response.set_sweep_id(made.id());
  } else {
    v1::Job made;
    RETURN_IF_ERROR(services.coordinator.CreateJob(caller, complete(job), made));
    response.set_job_id(made.id());
  }
  return absl::OkStatus();
}

}  // namespace ballast
