#include "worker/agent/keeper/python_hook.h"

#include <fcntl.h>

#include <map>

namespace ballast {

absl::Status WritePythonHook(const Path& attempt_folder) {
  const std::map<std::string_view, std::string_view> files = {
#include "python_hook.inc"
  };
  const Path folder = PythonHookFolder(attempt_folder);
  RETURN_IF_ERROR(MakeFolder(folder));
  for (const auto& [name, content] : files) {
    ASSIGN_OR_RETURN(File file, File::Open(folder / name, O_WRONLY | O_CREAT | O_TRUNC));
    RETURN_IF_ERROR(file.Write(content));
  }
  return absl::OkStatus();
}

}  // namespace ballast
