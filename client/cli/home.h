#pragma once

#include <cstdlib>

#include "common/base/files.h"

namespace ballast {

// $BALLAST_HOME: the state of this user's local Ballast.
struct Home {
  Path folder;

  static Home Find() {
    const auto variable = [](const char* name) {
      const char* value = std::getenv(name);
      return Path(value == nullptr ? "" : value);
    };
    const Path chosen = variable("BALLAST_HOME");
    return {std::filesystem::absolute(chosen.empty() ? variable("HOME") / ".local/share/ballast"
                                                     : chosen)};
  }

  // It holds secrets, so it is its owner's alone.
  absl::Status Make() const {
    RETURN_IF_ERROR(MakeFolders(folder));
    Restrict(folder, 0700);
    return absl::OkStatus();
  }

  // `ballast up` holds it, and keeps its process id in it.
  Path lock() const { return folder / "up.lock"; }
  Path endpoint() const { return folder / "endpoint.json"; }
  Path token() const { return folder / "token"; }
  Path database() const { return folder / "ballast.db"; }
  Path log() const { return folder / "ballast.log"; }
  Path storage() const { return folder / "jobs"; }
};

}  // namespace ballast
