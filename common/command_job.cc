#include "common/command_job.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_split.h"

namespace ballast {
namespace {

// Empty if it can.
std::string WhyItCannotRun(const Path& program) {
  std::error_code ignored;
  if (std::filesystem::is_directory(program, ignored)) return "it is a folder";
  return access(program.c_str(), X_OK) == 0 ? "" : strerrordesc_np(errno);
}

}  // namespace

bool IsSetByBallast(std::string_view variable) {
  constexpr std::string_view kNames =
      "RANK LOCAL_RANK GROUP_RANK ROLE_RANK ROLE_NAME WORLD_SIZE LOCAL_WORLD_SIZE "
      "GROUP_WORLD_SIZE ROLE_WORLD_SIZE MASTER_ADDR MASTER_PORT TORCHELASTIC_RESTART_COUNT "
      "TORCHELASTIC_MAX_RESTARTS TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE "
      "TORCHELASTIC_ERROR_FILE CUDA_VISIBLE_DEVICES BALLAST_SOCKET BALLAST_JOB_ID "
      "BALLAST_ATTEMPT BALLAST_LASTING_FOLDER";
  const std::vector<std::string_view> names = absl::StrSplit(kNames, ' ');
  return std::ranges::count(names, variable) > 0;
}

void HideEnv(v1::JobSpec& spec) {
  for (auto& [name, value] : *spec.mutable_env()) value = "(hidden)";
}

absl::StatusOr<Path> FindProgram(const v1::JobSpec& spec, const Path& workdir) {
  if (access((workdir / ".").c_str(), X_OK) != 0) {
    return Invalid("workdir: cannot enter ", workdir.native(), ": ", strerrordesc_np(errno), ".");
  }
  const std::string& name = spec.command(0);
  const std::string_view advice =
      name.find(' ') == std::string::npos
          ? ""
          : " No shell splits a command: give each argument as an item of a list.";
  if (name.find('/') != std::string::npos) {
    Path program = workdir / name;
    const std::string why = WhyItCannotRun(program);
    if (why.empty()) return program;
    return Invalid("command: cannot run ", program.lexically_normal().native(), ": ", why, ".",
                   advice);
  }
  const char* inherited = std::getenv("PATH");
  std::string path = inherited != nullptr ? inherited : "/usr/bin:/bin";
  if (spec.env().contains("PATH")) path = spec.env().at("PATH");
  for (const std::string_view folder : absl::StrSplit(path, ':')) {
    if (Path program = workdir / folder / name; WhyItCannotRun(program).empty()) {
      return program;
    }
  }
  return Invalid("command: there is no program \"", name, "\" on ",
                 spec.env().contains("PATH") ? "env.PATH" : "the PATH " + path, ".", advice,
                 Exists(workdir / name) ? absl::StrCat(" For the file in workdir, write [./", name,
                                                       "] or [python, ", name, "].")
                                        : "");
}

}  // namespace ballast
