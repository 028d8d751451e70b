// Turns a checkpoint into what people take away, on this machine.
#pragma once

#include <map>

#include "ballast/v1/export.pb.h"
#include "client/cli/client.h"

namespace ballast {

inline constexpr char kModelCardName[] = "README.md";
inline constexpr char kGgufName[] = "model.gguf";

// As Command.descriptors: where the converters' messages go, if not where ours do.
using Redirections = std::map<int, int>;

// Returns a folder in `scratch` with the model and its card, or with a command's files.
absl::StatusOr<Path> Convert(Client& client, const v1::ExportTask& task, const Path& scratch,
                             const Redirections& output = {});

// INVALID_ARGUMENT if the program says that its input is wrong.
absl::Status RunConverter(const std::vector<std::string>& words, const Redirections& output);

}  // namespace ballast
