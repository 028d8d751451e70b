// Shell completion. The scripts in shells/ know no command or flag: at each Tab they run
// `ballast __complete WORD...`, which reads the answer off the parser.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "client/cli/client.h"

namespace ballast {

// By the shell's name.
const std::map<std::string, std::string_view>& CompletionScripts();

// Prints what the last of `words` may become, a line each, with a tab before any description.
// Returns false instead if it is a file's name, which is the shell's to complete.
// `connect` gives the server to ask for jobs and nodes, if there is one. `words` is not empty.
bool Complete(const CLI::App& app, std::span<const std::string> words,
              const std::function<std::optional<Client>()>& connect);

}  // namespace ballast
