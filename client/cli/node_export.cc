#include "client/cli/node_export.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/ascii.h"
#include "client/cli/conversion.h"
#include "common/base/proto_json.h"
#include "common/export/export_task.h"
#include "common/ipc/line_channel.h"
#include "common/ipc/process.h"
#include "common/storage/checksum.h"
#include "common/storage/folder_store.h"
#include "common/storage/job_folder.h"

namespace ballast {
namespace {

// Safe as a file's name on any system.
std::string StemOf(const v1::ExportTask& task) {
  std::string stem = task.job().name().substr(0, 64);
  std::ranges::replace_if(stem, [](char each) { return !absl::ascii_isalnum(each); }, '-');
  if (stem.empty() || stem.front() == '-') stem = task.job().id();
  if (task.has_checkpoint()) absl::StrAppend(&stem, "-step-", task.checkpoint().step());
  return stem;
}

absl::StatusOr<v1::FileRecord> Store(Client& client, const Path& file, const Path& address) {
  ASSIGN_OR_RETURN(const ObjectStore::Object found, LocalStore().Stat(file));
  Checksummer sum;
  RETURN_IF_ERROR(LocalStore().Get(file, 0, found.bytes, [&](std::string_view next) {
    sum.Add(next);
    return absl::OkStatus();
  }));
  v1::FileRecord record;
  record.set_path(address.filename());
  record.set_bytes(found.bytes);
  record.set_checksum(sum.Finish());
  RETURN_IF_ERROR(client.Transfer([&](ServerStore& server, const Meter& meter) {
    return UploadFile(server, file, address, record.checksum(), meter);
  }));
  return record;
}

absl::StatusOr<v1::ExportResult> Make(const v1::ExportCommand& command, const Path& notes,
                                      const Path& errors) {
  const v1::ExportTask& task = command.task();
  ASSIGN_OR_RETURN(const File out, File::Open(notes, O_WRONLY | O_CREAT | O_APPEND));
  ASSIGN_OR_RETURN(const File err, File::Open(errors, O_WRONLY | O_CREAT | O_APPEND));
  const Redirections output = {{STDOUT_FILENO, out.fd()}, {STDERR_FILENO, err.fd()}};
  Client client(command.server(), command.token(),
                {.ca_file = command.ca_file(), .insecure = command.insecure()});
  // The agent ends this process once the export is not wanted.
  client.WaitWithoutLimit();
  ASSIGN_OR_RETURN(const Path made, Convert(client, task, command.scratch(), output));

  const std::string stem = StemOf(task);
  // From a file here to its name in the storage.
  std::vector<std::pair<Path, std::string>> files = {{made / kGgufName, stem + ".gguf"}};
  if (!IsGguf(task.options())) {
    files = {{Path(command.scratch()) / "archive", stem + ".zip"}};
    RETURN_IF_ERROR(RunConverter(
        {SiblingProgram("ballast-integration"), "zip", made, files[0].first, stem}, output));
  }
  if (!task.model_card().empty()) files.emplace_back(made / kModelCardName, stem + ".md");
  v1::ExportResult result;
  for (const auto& [file, name] : files) {
    ASSIGN_OR_RETURN(*result.add_files(),
                     Store(client, file, ExportFolder(task.job().folder(), task.id()) / name));
  }
  result.set_message(LastLines(notes));
  return result;
}

}  // namespace

int RunExporter() {
  // Training comes first, for the cores and for the memory.
  setpriority(PRIO_PROCESS, 0, 10);
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  LineChannel agent{Fd(kChannelFd)};
  v1::ExportCommand command;
  if (agent.Receive(command).value_or(LineChannel::Got::kClosed) != LineChannel::Got::kMessage)
    return 1;
  const Path scratch = command.scratch();
  const absl::StatusOr<v1::ExportResult> made =
      Make(command, scratch / "notes", scratch / "errors");
  v1::ExportResult result = made.value_or(v1::ExportResult());
  if (!made.ok()) {
    result.set_message(AsUtf8(absl::StripAsciiWhitespace(
        absl::StrCat(LastLines(scratch / "errors"), "\n", made.status().message()))));
  }
  return agent.Send(result).ok() ? 0 : 1;
}

}  // namespace ballast
