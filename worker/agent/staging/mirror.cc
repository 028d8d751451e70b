#include "worker/agent/staging/mirror.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/base/parallel.h"
#include "common/base/proto_json.h"
#include "common/base/units.h"
#include "common/storage/folder_store.h"

namespace ballast {
namespace {

using Objects = std::vector<ObjectStore::Object>;

constexpr absl::Duration kSettled = absl::Seconds(5);
// What a file that keeps growing may cost, since it goes up whole each time.
constexpr int64_t kBytesPerSecond = 1 << 20;

}  // namespace

absl::Status Mirror::Download(const std::function<absl::Status(int64_t)>& make_room,
                              const Meter& meter) {
  absl::StatusOr<Objects> objects = store_->Walk(address_);
  if (absl::IsNotFound(objects.status())) objects = Objects();
  RETURN_IF_ERROR(objects.status());
  std::erase_if(*objects, [](const auto& each) { return !IsPlainPath(each.path); });
  RETURN_IF_ERROR(LocalStore().Delete(local_));
  RETURN_IF_ERROR(MakeFolder(local_));
  int64_t bytes = 0;
  for (const ObjectStore::Object& each : *objects) bytes += each.bytes;
  RETURN_IF_ERROR(make_room(bytes));
  RETURN_IF_ERROR(InParallel(*objects, [&](const ObjectStore::Object& each) {
    const Path file = local_ / each.path;
    const absl::Status got =
        DownloadFile(*store_, address_ / each.path, each.bytes, file, "", meter);
    // Scripts look for their newest save by its time.
    std::error_code ignored;
    last_write_time(file, std::chrono::file_clock::from_sys(absl::ToChronoTime(each.modified)),
                    ignored);
    return got;
  }));
  for (const ObjectStore::Object& each : *objects) Skip(each.path);
  return absl::OkStatus();
}

void Mirror::Skip(const std::string& path) {
  if (const absl::StatusOr<ObjectStore::Object> file = LocalStore().Stat(local_ / path);
      file.ok()) {
    known_[path] = {.bytes = file->bytes, .modified = file->modified, .uploaded = SteadyNow()};
  }
}

absl::StatusOr<Objects> Mirror::List() const {
  if (only_.empty()) return LocalStore().Walk(local_);
  Objects files;
  for (const std::string& name : LocalStore().Names(local_).value_or(std::vector<std::string>())) {
    if (!absl::StrContains(name, only_)) continue;
    if (const auto file = LocalStore().Stat(local_ / name); file.ok()) files.push_back(*file);
  }
  return files;
}

absl::Status Mirror::Upload(bool last, const Meter& meter) {
  ASSIGN_OR_RETURN(Objects files, List());
  std::ranges::stable_sort(files, {}, &ObjectStore::Object::modified);
  std::set<std::string> gone;
  for (const auto& [path, known] : known_) gone.insert(path);
  for (const ObjectStore::Object& file : files) {
    gone.erase(file.path);
    if (AsUtf8(file.path) != file.path) continue;
    Known& known =
        known_.try_emplace(file.path, -1, absl::InfinitePast(), SteadyNow()).first->second;
    if (known.bytes == file.bytes && known.modified == file.modified) continue;
    const bool costly = SteadyNow() - known.uploaded < absl::Seconds(file.bytes / kBytesPerSecond);
    if (!last && costly && absl::Now() - file.modified < kSettled) return absl::OkStatus();
    const absl::Status put =
        UploadFile(*store_, local_ / file.path, address_ / file.path, "", meter);
    // It was moved or cut meanwhile, so the list is out of date.
    if (!last && (absl::IsNotFound(put) || absl::IsDataLoss(put))) return absl::OkStatus();
    RETURN_IF_ERROR(put);
    known = {.bytes = file.bytes, .modified = file.modified, .uploaded = SteadyNow()};
  }
  // A walk may see an old save gone and yet miss the new one, so only the next is believed.
  for (const std::string& path : gone) {
    // A folder of that name would go with it.
    if ((last || missed_.contains(path)) && !Exists(local_ / path)) {
      RETURN_IF_ERROR(meter(0));
      RETURN_IF_ERROR(store_->Delete(address_ / path));
      known_.erase(path);
    }
  }
  missed_ = std::move(gone);
  return absl::OkStatus();
}

}  // namespace ballast
