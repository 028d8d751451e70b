#include "common/remote/s3_inputs.h"

#include "absl/strings/match.h"
#include "common/base/parallel.h"

namespace ballast {
namespace {

using Objects = std::vector<ObjectStore::Object>;

// Sets `folder` to where their paths start.
absl::StatusOr<Objects> Find(ObjectStore& store, const InputField& field, Path& folder) {
  const std::string& address = *field.path;
  folder = address;
  if (field.kind == v1::Input::FILES) {
    const size_t wildcard = address.find_first_of("*?[");
    folder = address.substr(0, address.rfind('/', wildcard));
    if (folder.native().size() <= kS3Scheme.size()) return absl::NotFoundError("");
    const absl::StatusOr<ObjectStore::Object> one = store.Stat(address);
    if (one.ok()) {
      folder = Path(address).parent_path();
      return Objects{*one};
    }
    if (wildcard == std::string::npos || !absl::IsNotFound(one.status())) return one.status();
  }
  ASSIGN_OR_RETURN(Objects objects, store.Walk(folder));
  std::vector<std::string> paths;
  for (const ObjectStore::Object& each : objects) paths.push_back(each.path);
  if (field.kind == v1::Input::MODEL) paths = ModelFilesAmong(std::move(paths));
  std::erase_if(objects, [&](const ObjectStore::Object& each) {
    if (!IsPlainPath(each.path)) return true;
    if (field.kind == v1::Input::MODEL) return std::ranges::count(paths, each.path) == 0;
    return field.kind == v1::Input::FILES &&
           !MatchesGlob(address.substr(folder.native().size() + 1), each.path);
  });
  return objects;
}

}  // namespace

absl::Status FetchS3Input(ObjectStore& store, const InputField& field, const Path& to,
                          const std::function<absl::Status(int64_t)>& make_room,
                          const Meter& meter) {
  const std::string address = *field.path;
  if (!IsPlainPath(address.substr(kS3Scheme.size()))) {
    return Invalid(field.name, " is \"", address, "\"; it must be s3://BUCKET/KEY.");
  }
  Path folder;
  const absl::StatusOr<Objects> objects = Find(store, field, folder);
  if (absl::IsNotFound(objects.status()) || (objects.ok() && objects->empty())) {
    return Invalid(field.name, ": no object matches ", address, ".");
  }
  // Waiting would not mend a wrong name, or a key that may not read it.
  if (!objects.ok() && absl::StrContains(objects.status().message(), ": HTTP 40")) {
    return Invalid(field.name, ": ", objects.status().message(),
                   ". Check the address, and that the agents' or the server's key may read it.");
  }
  RETURN_IF_ERROR(objects.status());
  int64_t bytes = 0;
  for (const ObjectStore::Object& each : *objects) bytes += each.bytes;
  RETURN_IF_ERROR(make_room(bytes));
  const auto local = [&](const Path& path) { return to / path.native().substr(kS3Scheme.size()); };
  *field.path = local(address);
  return InParallel(*objects, [&](const ObjectStore::Object& each) {
    return DownloadFile(store, folder / each.path, each.bytes, local(folder / each.path), "",
                        meter);
  });
}

}  // namespace ballast
