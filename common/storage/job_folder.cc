#include "common/storage/job_folder.h"

#include <sys/stat.h>

namespace ballast {

absl::StatusOr<std::string> ReadStorageId(ObjectStore& store, const Path& storage) {
  return store.Read(StorageMarker(storage), 1024);
}

mode_t ModeOfFoldersIn(const Path& storage) {
  struct stat info{};
  return stat(storage.c_str(), &info) == 0 && (info.st_mode & S_ISGID) != 0 ? 0750 : 0700;
}

absl::StatusOr<NumberedFolders> ListNumberedFolders(ObjectStore& store, const Path& parent,
                                                    std::string_view prefix) {
  NumberedFolders folders;
  const absl::StatusOr<std::vector<std::string>> names = store.Names(parent);
  if (absl::IsNotFound(names.status())) return folders;
  if (!names.ok()) return absl::UnavailableError(names.status().message());
  for (const std::string& name : *names) {
    int number = 0;
    if (name.starts_with(prefix) && absl::SimpleAtoi(name.substr(prefix.size()), &number)) {
      folders[number] = parent / name;
    }
  }
  return folders;
}

void FollowStorage(const Path& storage, v1::Plan& plan) {
  if (!plan.has_train()) return;
  // Tokens lie in STORAGE/JOB/inputs/ENTRY, or for the first release in STORAGE/cache/ENTRY.
  const Path holder = Path(plan.train().path()).parent_path().parent_path();
  Path before = holder.parent_path();
  if (holder != CacheFolder(before)) before = before.parent_path();
  const auto follow = [&](std::string& path, std::string_view suffix) {
    if (!path.starts_with(before.native() + "/")) return;
    const std::string moved = storage / Path(path).lexically_relative(before);
    if (Exists(absl::StrCat(moved, suffix))) path = moved;
  };
  follow(*plan.mutable_train()->mutable_path(), ".ids");
  if (plan.has_validation()) follow(*plan.mutable_validation()->mutable_path(), ".ids");
  follow(*plan.mutable_tokenizer_folder(), "");
  follow(*plan.mutable_model()->mutable_folder(), "");
  follow(*plan.mutable_model()->mutable_adapter_folder(), "");
}

bool HaveSameValidation(const v1::Plan& a, const v1::Plan& b) {
  const auto entry = [](const v1::Plan& plan) {
    return Path(plan.validation().path()).parent_path().filename();
  };
  return entry(a) == entry(b);
}

}  // namespace ballast
