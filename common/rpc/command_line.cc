#include "common/rpc/command_line.h"

#include <CLI/impl/App_inl.hpp>
#include <CLI/impl/Argv_inl.hpp>
#include <CLI/impl/Config_inl.hpp>
#include <CLI/impl/Encoding_inl.hpp>
#include <CLI/impl/ExtraValidators_inl.hpp>
#include <CLI/impl/Formatter_inl.hpp>
#include <CLI/impl/Option_inl.hpp>
#include <CLI/impl/Split_inl.hpp>
#include <CLI/impl/StringTools_inl.hpp>
#include <CLI/impl/TypeTools_inl.hpp>
#include <CLI/impl/Validators_inl.hpp>
#include <csignal>
#include <cstdio>
#include <iostream>

namespace ballast {

std::optional<int> ParseFlags(CLI::App& app, int argc, char** argv) {
  app.set_version_flag("--version", BALLAST_VERSION);
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
}

int RunService(CLI::App& app, int argc, char** argv, const std::function<absl::Status()>& serve) {
  if (const std::optional<int> done = ParseFlags(app, argc, argv)) return *done;
  // A closed terminal or pipe must not take jobs down.
  std::signal(SIGPIPE, SIG_IGN);
  const absl::Status status = serve();
  if (status.ok()) return 0;
  std::cerr << status.message() << '\n';
  return absl::IsInvalidArgument(status) || absl::IsNotFound(status) ? 2 : 1;
}

int Guard(int (*main)(int, char**), int argc, char** argv) noexcept {
  // gRPC would otherwise log each failed handshake, which our own messages explain.
  setenv("GRPC_VERBOSITY", "ERROR", /*replace=*/0);
  try {
    return main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace ballast
