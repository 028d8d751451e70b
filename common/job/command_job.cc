#include "common/job/command_job.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <regex>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace ballast {
namespace {

// Empty if it can.
std::string WhyItCannotRun(const Path& program) {
  std::error_code ignored;
  if (std::filesystem::is_directory(program, ignored)) return "it is a folder";
  return access(program.c_str(), X_OK) == 0 ? "" : std::strerror(errno);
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

std::string LauncherIn(const v1::JobSpec& spec) {
  // At the start of the command or of one in a shell's line, or after what runs another program.
  static const std::regex kLauncher(
      R"((?:^|[;&|] ?|-l?c |exec |env |run |-m )(?:\w+=\S* )*(?:\S*/)?)"
      R"((torchrun|deepspeed|mpirun|mpiexec|accelerate[ -]launch|accelerate\.commands\.launch|)"
      R"(torch\.distributed\.(?:run|launch))(?: |$))");
  const std::string line = absl::StrJoin(spec.command(), " ").substr(0, 1024);
  std::smatch found;
  return std::regex_search(line, found, kLauncher) ? found.str(1) : "";
}

absl::StatusOr<Path> FindProgram(const v1::JobSpec& spec, const Path& workdir,
                                 const Environment& inherited) {
  if (access((workdir / ".").c_str(), X_OK) != 0) {
    return Invalid("workdir: cannot enter ", workdir.native(), ": ", std::strerror(errno), ".");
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
  std::string path = inherited.contains("PATH") ? inherited.at("PATH") : "/usr/bin:/bin";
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
