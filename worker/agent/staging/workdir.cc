#include "worker/agent/staging/workdir.h"

namespace ballast {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<std::string>> FillWorkdir(const Path& code, const Path& lasting) {
  const Path marker = lasting / ".workdir";
  const bool is_new = ReadFile(marker, 1 << 10).value_or("") != code.filename();
  RETURN_IF_ERROR(MakeFolder(lasting));
  RETURN_IF_ERROR(MakeFolder(UploadedWorkdir(lasting)));
  std::vector<std::string> added;
  try {
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(code)) {
      const Path path = UploadedWorkdir("") / entry.path().lexically_relative(code);
      const bool exists = fs::exists(fs::symlink_status(lasting / path));
      if (fs::is_directory(entry.symlink_status())) {
        fs::create_directories(lasting / path);
      } else if (is_new || !exists) {
        fs::remove_all(lasting / path);
        fs::copy(entry.path(), lasting / path, fs::copy_options::copy_symlinks);
        if (!exists) added.push_back(path);
      } else if (!entry.is_symlink()) {
        // The store keeps no modes.
        fs::permissions(lasting / path, entry.status().permissions());
      }
    }
  } catch (const fs::filesystem_error& error) {
    return absl::ErrnoToStatus(error.code().value(), UploadedWorkdir(lasting).native());
  }
  if (is_new) RETURN_IF_ERROR(PublishFile(marker, code.filename().native()));
  return added;
}

}  // namespace ballast
