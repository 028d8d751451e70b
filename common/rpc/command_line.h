// What the main functions of the server, the agent and the CLI have in common.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <optional>

#include "absl/status/status.h"

namespace ballast {

// Adds --version, then parses. Returns the exit status if the program is done:
// 0 after --help or --version, 2 after bad usage.
std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv);

// Parses, then runs `serve` and prints its error. Bad flags or files exit with 2.
int RunService(CLI::App& app, int argc, char** argv, const std::function<absl::Status()>& serve);

// Runs `main`; an exception that escapes it is printed, and exits with 1.
int Guard(int (*main)(int, char**), int argc, char** argv) noexcept;

}  // namespace ballast
