// The paths in a spec or a plan that name files, and how they are pointed at copies.
#pragma once

#include <vector>

#include "ballast/v1/plan.pb.h"
#include "ballast/v1/storage.pb.h"
#include "common/base/files.h"

namespace ballast {

inline constexpr int kMostStamps = 17;

using Uploads = google::protobuf::RepeatedPtrField<v1::Upload>;

struct InputField {
  std::string_view name;
  std::string* path = nullptr;
  v1::Input::Kind kind = v1::Input::KIND_UNSPECIFIED;
};
// Those that hold an absolute path or an s3:// address.
std::vector<InputField> InputFieldsOf(v1::JobSpec& spec);

struct PlanField {
  std::string* path = nullptr;
  // All that the job needs for it lies in here.
  Path folder;
  bool is_model = false;
};
// What ranks and an export read.
std::vector<PlanField> PlanFieldsOf(v1::Plan& plan);
// Whether all of those have been uploaded.
bool IsUploaded(v1::Plan plan);

// The one for that very path; null if there is none.
const v1::Upload* UploadOf(const Uploads& uploads, const std::string& path);
// A path in the folder `from`, as it is in `to`.
std::string Moved(const std::string& path, const Path& from, const Path& to);
// Points the plan's paths in `upload` at a copy of its tree in `root`.
void MovePlan(v1::Plan& plan, v1::Upload upload, const Path& root);

// Of the files in a Hugging Face folder, by their paths from it: those that a job may read.
std::vector<std::string> ModelFilesAmong(std::vector<std::string> paths);
std::vector<std::string> ModelFilesIn(const Path& folder);
// As Python's glob with `**`, which passes over hidden files. Both are relative.
bool MatchesGlob(const Path& pattern, const Path& path);

// Nothing if the file is not there.
std::optional<v1::Input::Stamp> StampOf(const Path& path);
// Whether this machine has the very files that were stamped; with no stamps, the path.
bool Sees(const v1::Input& input);

}  // namespace ballast
